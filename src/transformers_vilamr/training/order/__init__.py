"""Which rows come in which step."""
