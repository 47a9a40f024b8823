"""Stands in for the kubelet of every node. It knows Kubernetes, and nothing of what the pods run."""
