"""Using a trained model: predicting, comparing systems, and exporting."""
