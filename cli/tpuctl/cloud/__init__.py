"""Setting up: the workload's image."""
