"""Atomic saves, finding the last whole checkpoint, and stop signals."""
