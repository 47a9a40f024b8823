"""Checkpoints, and Hugging Face weights in and out."""
