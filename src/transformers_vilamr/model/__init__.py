"""The model, its processor and their place in the Auto classes."""
