"""Each field's range, over a bounded random sample of the items."""

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.fields import Field
from replayhub.protocol.data.ragged import LISTED, TEXT_TYPES, Ragged
from replayhub.protocol.data.tree import dotted

from ..core.contents import Contents
from .field_reader import MAX_READ_BYTES, FieldReader
from .item_reports import FieldReport, FieldStats
from .selection import at_random

STATS_ITEMS = 1024


def report(contents: Contents) -> FieldReport:
    reader, budget = FieldReader(contents), MAX_READ_BYTES
    slots = at_random(contents.slots, STATS_ITEMS, np.random.default_rng())
    filled = {path: reader.filled(path, slots) for path in reader.fields}
    sizes = {p: reader.sizes(p, filled[p]) * _effort(f) for p, f in reader.fields.items()}
    stats = {}
    # The small fields first, so that what they leave of the budget goes to the large.
    for done, path in enumerate(sorted(sizes, key=lambda path: sizes[path].sum())):
        totals = sizes[path].cumsum()
        count = int(totals.searchsorted(budget // (len(sizes) - done), "right"))
        field = reader.fields[path]
        stats[path] = FieldStats(dotted(path), field.dtype, list(field.shape), count)
        if count:
            budget -= int(totals[count - 1])
            _measure(reader.read(path, filled[path][:count]), stats[path])
    total = contents.slots.size
    complete = len(slots) == total and all(stats[p].looked_at == len(filled[p]) for p in stats)
    return FieldReport([stats[path] for path in reader.fields], total, complete)


def _effort(field: Field) -> int:
    """Lists of text are measured one string at a time, so fewer bytes of them are read."""
    return 32 if field.dtype in TEXT_TYPES and None in field.shape else 1


def _measure(column: NDArrayAny | Ragged, stats: FieldStats) -> None:
    if isinstance(column, Ragged) and column.text.endswith(LISTED):
        texts = (text for cell in column.cells() for text in cell)
        column = np.fromiter((len(t.encode() if isinstance(t, str) else t) for t in texts), int)
    elif isinstance(column, Ragged):
        column = column.lengths if column.text else column.values
    stats.values = column.size
    with np.errstate(invalid="ignore", over="ignore"):
        if column.dtype.kind not in "biu":
            finite = np.isfinite(column)
            stats.nan = int(np.count_nonzero(np.isnan(column)))
            stats.infinite = column.size - int(np.count_nonzero(finite)) - stats.nan
            column = column[finite].astype(np.promote_types(column.dtype, np.float32))
        if column.size:
            stats.minimum, stats.maximum = float(column.min()), float(column.max())
            stats.mean = float(column.mean(dtype=np.float64))
            if not np.isfinite(stats.mean):
                # The sum overflowed.
                stats.mean = float((column / column.size).sum())
