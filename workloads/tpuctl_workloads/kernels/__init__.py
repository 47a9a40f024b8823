"""Attention, the vocabulary and the experts, each written for one shard of the mesh."""
