"""Public training data, read into records with their raw rationales."""

from .catalog import SOURCES, Source, find_source, load_source
from .mixing import mix_sources

__all__ = ["SOURCES", "Source", "find_source", "load_source", "mix_sources"]
