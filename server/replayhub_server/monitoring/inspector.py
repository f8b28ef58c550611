"""Reads items for the dashboard, a bounded number of bytes at a time."""

from typing import Any

import numpy as np

from replayhub.protocol.data.dtypes import NDArrayAny
from replayhub.protocol.data.ragged import TEXT_TYPES, Ragged
from replayhub.protocol.data.tree import Path, dotted
from replayhub.protocol.errors import InvalidRequestError, show, show_bytes
from replayhub.protocol.members import Member

from ..core.buffer import Buffer
from ..core.kernels import Ints
from ..core.system_columns import TIMES_SAMPLED
from . import field_stats, item_facts, item_ids, paging, pictures, values
from .activity import clock
from .ages import AgeTracker
from .field_reader import MAX_READ_BYTES, FieldReader
from .item_reports import FieldReport, Item, ItemField, ItemPage, ListedItem

# A larger value gets no preview in a list. This is enough for a camera's 640 by 480 pixels.
MAX_PREVIEWED_BYTES = 1 << 20


class Inspector:
    """Serves one request. `shards` says where each of the buffer's shards is, if it has any."""

    def __init__(self, buffer: Buffer, age_tracker: AgeTracker, shards: list[Member]) -> None:
        self._buffer, self._age_tracker, self._shards = buffer, age_tracker, shards
        self._contents, self._slots = buffer.contents, buffer.contents.slots
        self._reader = FieldReader(buffer.contents)
        self._stackings = buffer.contents.columns.layout.stackings
        self._budget = MAX_READ_BYTES
        # Read once, or the later items of a page would seem older than the earlier.
        self._now = clock()

    def page(self, request: paging.PageRequest, *, with_first: bool) -> ItemPage:
        slots, offset, previous, following = paging.choose(self._slots, request)
        path = min(self._reader.fields, key=self._dullness, default=())
        return ItemPage(
            items=[self._listed(slot, path) for slot in slots[:, None]],
            first=self._item(slots[:1]) if with_first and len(slots) else None,
            offset=offset,
            total=self._slots.size,
            previous=previous,
            next=following,
            inserted=self._contents.counters.inserted,
            shard=bool(self._shards),
        )

    def item(self, item_id: int, move: int) -> Item:
        """Or the step so many later or earlier in its episode, or the nearest that there is."""
        slot, _ = item_facts.walk(self._contents.episodes.links, self._find(item_id), move)
        return self._item(slot)

    def column(self, item_id: int, number: int) -> NDArrayAny | Ragged:
        """One item's value of one field. Fields go by number, since two may have one name."""
        slot, paths = self._find(item_id), list(self._reader.fields)
        if number >= len(paths):
            raise InvalidRequestError(f"field is {number}, but the last one is {len(paths) - 1}")
        path, name = paths[number], show(dotted(paths[number]))
        if not len(self._reader.filled(path, slot)):
            raise InvalidRequestError(f"the late field {name} of item {item_id} is not filled")
        if (size := int(self._reader.sizes(path, slot)[0])) > MAX_READ_BYTES:
            raise InvalidRequestError(
                f"field {name} of item {item_id} has {show_bytes(size)}, but the dashboard reads "
                f"at most {show_bytes(MAX_READ_BYTES)}"
            )
        return self._reader.read(path, slot)

    def fields(self) -> FieldReport:
        return field_stats.report(self._contents)

    def _find(self, item_id: int) -> Ints:
        slot = self._slots.find(np.array([item_id]))
        if slot[0] < 0:
            raise item_ids.not_found(item_id, self._buffer, self._shards)
        return slot

    def _facts(self, slot: Ints) -> dict[str, Any]:
        slots, ids = self._slots, self._slots.ids[slot]
        age = self._now - float(self._age_tracker.stored_at(ids)[0])
        return {
            "id": str(ids[0]),
            "priority": abs(float(slots.priorities[slot[0]])),
            "times_sampled": int(slots.system[TIMES_SAMPLED][slot[0]]),
            "age": None if np.isnan(age) else age,
            "place": item_facts.place(self._contents, slot),
            "rollout": item_facts.rollout(self._contents, self._reader, slot),
        }

    def _dullness(self, path: Path) -> tuple[bool, int]:
        """A list shows the field that is likeliest to tell items apart at a glance."""
        field = self._reader.fields[path]
        rollout_fields = self._contents.columns.layout.rollout_fields
        is_text, axes = field.dtype in TEXT_TYPES, len(field.shape)
        may_be_image = axes > 2 or (axes == 2 and field.dtype == "uint8")
        kinds = [path in self._stackings, may_be_image and not is_text, is_text, axes > 0, True]
        said_elsewhere = path in (rollout_fields.key, rollout_fields.version)
        return said_elsewhere or dotted(path).startswith("next"), kinds.index(True)

    def _listed(self, slot: Ints, path: Path) -> ListedItem:
        listed = ListedItem(**self._facts(slot), field=dotted(path))
        if not len(self._reader.filled(path, slot)):
            listed.preview = "(missing)"
        elif (size := int(self._reader.sizes(path, slot)[0])) > MAX_PREVIEWED_BYTES:
            listed.preview = f"({show_bytes(size)})"
        else:
            column = self._reader.read(path, slot)
            if (array := _array_of(column)) is not None and not self._numbers_first(path, array):
                listed.thumbnail = pictures.thumbnail(array, self._stackings.get(path))
            listed.preview = None if listed.thumbnail else values.preview(column)
        return listed

    def _item(self, slot: Ints) -> Item:
        fields = [self._field(path, slot) for path in self._reader.fields]
        return Item(**self._facts(slot), fields=fields)

    def _field(self, path: Path, slot: Ints) -> ItemField:
        field = self._reader.fields[path]
        shown = ItemField(dotted(path), list(path), field.dtype, list(field.shape))
        if not len(self._reader.filled(path, slot)):
            shown.missing = True
            return shown
        if (size := int(self._reader.sizes(path, slot)[0])) > self._budget:
            shown.note = f"{show_bytes(size)}, which is too much to read with the item"
            return shown
        self._budget -= size
        column = self._reader.read(path, slot)
        array = _array_of(column)
        if array is not None and (drawing := pictures.draw(array, self._stackings.get(path))):
            shown.picture, shown.note = drawing.picture, "; ".join(drawing.notes) or None
            if not self._numbers_first(path, array):
                return shown
        shown.value = values.write_out(column, values.limits_in_item(len(self._reader.fields)))
        return shown

    def _numbers_first(self, path: Path, array: NDArrayAny) -> bool:
        """Integers that are wider than a byte are more often tokens than pixels."""
        return array.dtype.kind in "iu" and array.itemsize > 1 and path not in self._stackings


def _array_of(column: NDArrayAny | Ragged) -> NDArrayAny | None:
    """One item's value, if it is a single array that may be images, such as a clip's frames."""
    if not isinstance(column, Ragged):
        return column[0, ...]
    return column.values if column.lengths.size == 1 and column.values.ndim > 2 else None
