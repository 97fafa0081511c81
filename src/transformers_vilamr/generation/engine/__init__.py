"""Continuous batching on the model's own forward pass: requests join and leave the batch at every step."""
