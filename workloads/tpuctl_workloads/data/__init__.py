"""From files to sharded batches."""
