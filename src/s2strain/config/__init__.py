"""Typed settings. Each key is declared once, with its help, its aliases and what changing it does to a run."""
