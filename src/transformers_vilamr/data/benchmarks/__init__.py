"""Public benchmarks, read into records."""

from .catalog import BENCHMARKS, Benchmark, find_benchmark, load_benchmark, load_questions

__all__ = ["BENCHMARKS", "Benchmark", "find_benchmark", "load_benchmark", "load_questions"]
