"""The run folder: checkpoints, lock, logs and dashboards."""
