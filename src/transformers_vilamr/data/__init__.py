"""The record, and its way from a file to tokens."""
