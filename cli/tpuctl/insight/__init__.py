"""Reading a run: its state, its logs and its profile."""
