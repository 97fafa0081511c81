"""
The model and its processor.

These files stand alone, so that Transformers can copy them into a checkpoint as remote code. Its loader follows only
`from .sibling import name`, and the copies must run on Python 3.14.
"""
