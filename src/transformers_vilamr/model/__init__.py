"""The model, its processor and their place in the Auto classes. Importing any part registers the Auto classes."""

from .registration import register

register()
