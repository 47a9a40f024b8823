"""The run folder, and the other files that a run reads, on disk or GCS. Nothing else knows their paths."""
