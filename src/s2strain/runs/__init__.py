"""The run's folder: its lock, atomic saves, the best checkpoint, the saved model, and earlier runs."""
