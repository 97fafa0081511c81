"""Running a model on a benchmark, scoring its replies, and comparing runs."""
