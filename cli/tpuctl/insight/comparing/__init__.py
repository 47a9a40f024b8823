"""Runs set side by side: two in detail, or a sweep in a table."""
