"""The files of runs and sweeps: results, checkpoints, metric logs and format migrations."""
