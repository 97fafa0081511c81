"""Making chain-of-thought training data from raw rationales."""
