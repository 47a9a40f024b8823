"""Start-up, supervision, reporting and profiling."""
