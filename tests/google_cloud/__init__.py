"""Stand-ins for Google Cloud on loopback, behind the real client libraries. docs/test-cluster.md describes them."""
