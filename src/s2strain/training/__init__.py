"""One run's state: its steps, their weights, the position in the data, and what a resume restores."""
