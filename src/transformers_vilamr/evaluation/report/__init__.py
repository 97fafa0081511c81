"""`report.html`: a run or a comparison as one page that needs no other file and no network."""

from .page import write_report

__all__ = ["write_report"]
