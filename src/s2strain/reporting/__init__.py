"""What people see of a run: the console, the files and the trackers."""
