"""Ready recipes, shipped as data."""
