"""Answering, with or without Chain-of-Description."""
