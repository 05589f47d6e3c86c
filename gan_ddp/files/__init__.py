"""Writing files so that nothing is lost, and reading those that cannot be trusted."""
