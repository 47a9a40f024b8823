"""Google Cloud's services, one file each, and the workload's image."""
