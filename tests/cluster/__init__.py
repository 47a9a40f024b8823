"""A real Kubernetes control plane with JobSet, a GCS emulator and a stand-in kubelet; see docs/test-cluster.md."""
