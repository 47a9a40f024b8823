"""The recipe, slices, model shapes and the mesh: pure data and its checks."""
