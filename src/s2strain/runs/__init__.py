"""All that knows a run's files: its id and records, the lock, atomic saves, the best checkpoint, earlier runs."""
