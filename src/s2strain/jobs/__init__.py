"""From a config to a finished folder: training, scoring and sweeps."""
