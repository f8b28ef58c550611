"""Pickles name the modules of their classes, so a module that has moved keeps its old name too."""

import sys

from .protocol.data import ragged

# A Batch with fields of variable length holds a `Ragged`.
sys.modules["replayhub.protocol.ragged"] = ragged
