"""From a recipe to Kubernetes objects, through the templates."""
