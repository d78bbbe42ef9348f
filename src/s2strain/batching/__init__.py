"""From row lengths to a plan of steps to one rank's batches."""
