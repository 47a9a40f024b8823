"""Jinja2 templates, shipped as data."""
