"""Scoring open replies with a language model as the judge."""
