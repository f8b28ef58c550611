"""Files into buffers, and buffers into files. docs/datasets.md describes the formats."""

from ._exporting import save
from ._importing import load
from ._steps import Summary

__all__ = ["Summary", "load", "save"]

for _name in __all__:
    globals()[_name].__module__ = __name__
