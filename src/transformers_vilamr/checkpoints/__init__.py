"""Loading, saving, merging and resuming."""
