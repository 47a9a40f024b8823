"""From xprof's traces to where a step goes, and what to change."""
