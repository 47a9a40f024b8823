"""What runs on every host: the JAX workload and its supervisor."""
