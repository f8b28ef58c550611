"""End flags of writers that go on recording after one, as robomimic does after a success."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...protocol.data.tree import Path
from .._columns import Column
from .._names import FLAGS, TERMINATED, TRUNCATED, Choice, is_flag, spelled_flag
from .bounds import sparse, whole


def is_end_flag(table: Mapping[str, Column], column: Column) -> bool:
    """By its values in the file, before any conversion that would refuse them."""
    return not isinstance(column.form, str) and is_flag(table.get(column.name, column))


class EarlyFlags:
    """A flag that is ever true before the last step ends nothing there, and is kept in a field.

    If the buffer has a schema, that decides on the field, so that any two files fit one buffer.
    """

    def __init__(self, choice: Choice, skipped: dict[str, str]) -> None:
        self._choice, self._skipped = choice, skipped
        self.found: set[Path] = set()

    def naming(self, table: Mapping[str, Column]) -> Choice:
        """Lets `dones` arrive as the end flag too, where the buffer has both fields."""
        choice = self._choice
        spelled = {name: spelled_flag(column) for name, column in table.items()}
        both = {name for name, flag in spelled.items() if flag and name in choice.schema}
        both -= {name for name in both if (name,) in FLAGS}
        given = {flag for name, flag in spelled.items() if name not in both}
        if any(flag[0] in choice.schema and flag not in given for flag in (TERMINATED, TRUNCATED)):
            return replace(choice, keep=choice.keep - both)
        return choice

    def at_end(
        self, table: Mapping[str, Column], columns: dict[Path, Column], count: int, *, learn: bool
    ) -> dict[Path, Column]:
        choice = self._choice
        for path in FLAGS:
            flag = columns.get(path)
            if not flag or flag.rows != count or not (learn or path in self.found):
                continue
            if not is_end_flag(table, flag):
                continue
            own = flag.name.rpartition("/")[2]
            name = f"recorded_{own}" if (own,) in FLAGS else own
            asked = name in choice.schema or (name != own and name in (choice.names or ()))
            if (values := whole(flag))[:-1].any() or (asked and (name,) not in columns):
                self.found.add(path)
            if path not in self.found:
                continue
            columns[path] = sparse(str(path[0]), count, np.array([count - 1]), values[-1:])
            if choice.schema and name not in choice.schema and choice.names is None:
                self._skipped[name] = "a field that the buffer lacks"
            else:
                columns[(name,)] = replace(table.get(flag.name, flag), name=name)
        return columns
