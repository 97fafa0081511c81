"""Tuning with the progressive curriculum."""
