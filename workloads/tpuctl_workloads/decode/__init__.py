"""The engine that generates text, and the decode task."""
