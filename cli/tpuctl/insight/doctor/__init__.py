"""Whether the project, the bucket, the cluster and the image are ready for a launch."""
