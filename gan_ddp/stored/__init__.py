"""Trained models as files: describing, reading, and starting a new run from one."""
