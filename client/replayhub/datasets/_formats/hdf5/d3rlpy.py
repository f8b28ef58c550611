"""What d3rlpy 2 dumps, read as one flat table.

Its root has `observations_0`, `actions_0`, `rewards_0` and a scalar `terminated_0`, then the same
for episode 1, and so on. The members of a tuple are `observations_0_0`, `observations_0_1`, ...
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ....protocol.data.fields import Field
from ....protocol.errors import SchemaError, show
from ..._columns import Column, common_length, joined
from ..._errors import prefixed
from ..._layouts.bounds import sparse
from ..._manifest import POSITION
from . import files

_NUMBERED = re.compile(r"(.+?)_([0-9]+)(?:_([0-9]+))?")


def is_dump(file: Any) -> bool:
    return {"columns", "num_episodes", "terminated_0"} <= set(files.keys_of(file))


def table_of(file: Any) -> dict[str, Column]:
    episodes: list[dict[str, str]] = []
    table, found = {}, dict[int, dict[str, str]]()
    for key in files.keys_of(file):
        if match := _NUMBERED.fullmatch(key):
            name = match[1] if match[3] is None else f"{match[1]}/{POSITION}{match[3]}"
            found.setdefault(int(match[2]), {})[name] = key
        else:
            table[key] = Column.refused(key, None, "is metadata")
    if (listed := _scalar(file, "num_episodes")) != len(found) or max(found) >= len(found):
        raise SchemaError(
            f"its num_episodes is {listed}, but it holds {len(found)}, numbered up to {max(found)}"
        )

    forms: dict[str, Field] = {}
    lengths, terminated = [], []
    for number, keys in sorted(found.items()):
        with prefixed(f"in episode {number}"):
            if odd := keys.keys() ^ found[0].keys():
                raise SchemaError(f"{show(min(odd))} is either missing, or not in episode 0")
            columns = {name: files.column_of(file, key) for name, key in keys.items()}
            del columns["terminated"]
            scalars = {name: column for name, column in columns.items() if column.rows is None}
            table |= scalars
            columns = {name: column for name, column in columns.items() if name not in scalars}
            if not columns or not (rows := common_length(columns)):
                continue
            now = {name: column.check() for name, column in columns.items()}
            forms = forms or now
            for name in sorted(forms.keys() | now.keys()):
                if now.get(name) != forms.get(name):
                    raise SchemaError(
                        f"column {show(keys[name])} holds {now.get(name, 'a scalar')}, "
                        f"but in earlier episodes {forms.get(name, 'a scalar')}"
                    )
            episodes.append(keys)
            lengths.append(rows)
            terminated.append(bool(_scalar(file, keys["terminated"])))

    def of_all(name: str, form: Field) -> Column:
        def parts() -> Iterable[Column]:
            return (files.column_of(file, keys[name]) for keys in episodes)

        return joined(replace(next(iter(parts())), name=name, form=form), sum(lengths), parts)

    last_rows, ended = np.cumsum(lengths) - 1, np.array(terminated, np.bool_)
    for name, rows_with in (("terminals", last_rows[ended]), ("timeouts", last_rows[~ended])):
        table[name] = sparse(name, sum(lengths), rows_with, np.ones(len(rows_with), np.bool_))
    return table | {name: of_all(name, form) for name, form in forms.items()}


def _scalar(file: Any, key: str) -> Any:
    node = files.member(file, key)
    if node is None or files.is_group(node) or files.column_of(file, key).rows is not None:
        raise SchemaError(f"{show(key)} must be a scalar, as d3rlpy writes it")
    return node[()]
