"""Training from a YAML recipe and command-line flags."""
