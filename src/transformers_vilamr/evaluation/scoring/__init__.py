"""From replies to scores with confidence intervals."""
