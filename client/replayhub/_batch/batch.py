"""A batch of rows, as samples return it."""

import itertools
import numbers
from collections.abc import (
    Callable,
    Collection,
    ItemsView,
    Iterable,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..protocol import messages
from ..protocol.data.arrays import unpack_owned
from ..protocol.data.dtypes import NDArrayAny
from ..protocol.data.leaves import unpack_reply
from ..protocol.data.ragged import Ragged
from ..protocol.data.tree import Path, describe, dotted, flatten, label, select, unflatten
from ..protocol.data.values import to_array
from ..protocol.errors import InvalidRequestError, SchemaError, counted, show
from ..protocol.interrupts import unless_interrupt
from .jax_arrays import beside, find_device, import_jax, is_jax, narrowed
from .leases import Borrowed, Lease, borrow, refuse
from .masks import MissingMasks, OffsetMasks
from .padding import pad
from .returns import agents_returns, episode_returns
from .selection import pick, row_numbers, scatter
from .tensors import import_torch, to_device, to_tensor

# These stay in NumPy when the rest becomes tensors.
_IDS = ("ids", "step_ids")
_Batch = TypeVar("_Batch", bound="Batch")
# Where each part's rows go in a joined batch. None puts one part after another.
_Places = list[NDArray[np.intp]] | None


class Batch:
    """Rows of items, as `Buffer.sample`, `Buffer.batches`, `Buffer.take` and others return them.

    `batch["obs"]` is a field or a group of fields, with one row for each item. Name a nested field
    as `batch["obs.joints"]` or `batch["obs", "joints"]`. An unknown name raises `KeyError`, and
    `name in batch` tests for one. Fields are NumPy arrays, except that text, JSON and rows of
    variable length are lists. The arrays are writable, and no later call changes them.

    `len(batch)` is the number of rows. Iterating over a batch raises `TypeError`. In a batch of
    windows, `ids`, `priorities` and `times_sampled` are those of each window's first step, which
    follows any burn-in.

    A batch from `Buffer.take` holds a lease, which `ack` or `release` ends. A `with` block acks at
    its end, or releases if an exception ends it, unless you have done either already.

    Attributes:
        data: All of the fields, nested as they were stored. If `fields` left out a member of a
            tuple, that member is `None`.
        ids: Each row's id, as int64. Pass them to `update_priorities`.
        weights: Each row's importance weight, as float32, by which to multiply its loss. They are
            all 1 unless the prioritized sampler drew the batch.
        probabilities: The chance that a single draw picks each row, as float64. They are all 1 if
            the rows were not drawn at random.
        priorities: Each item's priority as it was given, before `alpha` is applied, as float64.
        times_sampled: How often each item has been sampled, including in this batch, as int64.
        stale: For a batch from `get`, how many of the requested items were gone.
        discounts: With `gamma`, the factor for the value of the next state, so that the TD target
            is `reward + discounts * value(next_obs)`. It is 0 where the episode terminated. Its
            shape is `(n,)`, or that of `mask` for windows. Without `gamma`, `None`.
        mask: For windows, bools of shape `(n, burn_in + sequence_length)` that are true for real
            steps and false for padding. Otherwise `None`.
        step_ids: For windows, each step's id, in the shape of `mask`. Padding has the id -1.
            Otherwise `None`.
        is_first: For windows, bools in the shape of `mask` that are true where a step is the first
            of its episode. Otherwise `None`.
        parts: For a share from `take_step`, its micro-batches: a list of int64 arrays of row
            numbers, to pass to `select`. Every rank has equally many. Otherwise `None`.
        total_tokens: For a share from `take_step` with `balance`, the sum of that field's lengths
            over the shares of all ranks. Otherwise `None`.
    """

    __slots__ = (
        *("data", "stale", "parts", "total_tokens", *messages.PER_ROW_ARRAYS),
        *("_episode", "_forms", "_system_columns", "_missing", "_lease", "_masks"),
    )

    data: dict[str, Any]
    ids: NDArray[np.int64]
    weights: Any
    probabilities: Any
    priorities: Any
    times_sampled: Any
    stale: int
    discounts: Any
    mask: Any
    step_ids: Any
    is_first: Any
    parts: Any
    total_tokens: Any
    # For one whole episode: the path of its reward, which is empty if it has none.
    # For a whole episode, its reward. With an axis of agents, a list of that and their end flags.
    _episode: Path | list[Path] | None
    # For each field that comes as a list: an empty column, which tells its dtype and shape.
    _forms: dict[Path, Ragged]
    # The server's other arrays with one entry for each row, which read as attributes too.
    _system_columns: dict[str, Any]
    # For each late field, which rows lack it. None without late fields.
    _missing: dict[Path, Any] | None
    _lease: Lease | Borrowed | None
    # For each name in `offsets`, which steps are real. None without offsets.
    _masks: dict[Path, Any] | None

    # Hidden from type checkers, which would otherwise accept any misspelt attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # A batch may have been pickled before these attributes existed.
            if name == "_system_columns":
                return {}
            if name in ("parts", "total_tokens", "_missing", "_lease", "_masks"):
                return None
            if name in self._system_columns:
                return self._system_columns[name]
            raise AttributeError(f"'Batch' object has no attribute {name!r}", name=name, obj=self)

    def __getitem__(self, name: str | Path) -> Any:
        """A field or a group of fields, by key, dotted name or tuple."""
        if isinstance(name, str) and name in self.data:
            return self.data[name]
        if not isinstance(name, str | tuple):
            raise TypeError(f"a Batch is indexed by field name, not by {show(name)}")
        try:
            path = select(_leaves(self), name)[0]
        except unless_interrupt(SchemaError) as error:
            raise KeyError(str(error)) from None
        node: Any = self.data
        for depth, key in enumerate(path, start=1):
            node = node[key]
            if dotted(path[:depth]) == (name if isinstance(name, str) else dotted(name)):
                break
        return node

    def __contains__(self, name: object) -> bool:
        try:
            self[name]  # type: ignore[index]
        except unless_interrupt(KeyError, TypeError):
            return False
        return True

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> NoReturn:
        raise TypeError("a Batch is not iterable: use keys() or items() for its fields")

    def __repr__(self) -> str:
        fields = (f"{dotted(path)}: {_kind(self, path, c)}" for path, c in _leaves(self).items())
        return f"<Batch of {counted(len(self), 'row')}; {', '.join(fields)}>"

    def __enter__(self) -> Self:
        _own_lease(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _own_lease(self).leave(error)

    @property
    def missing(self) -> Mapping[str, Any]:
        """For each of the buffer's late fields, a bool for each row: true if it lacks the field.

        There, the field itself holds zeros, an empty row or `None`. The keys are dotted names.
        """
        return MissingMasks(self._missing or {})

    @property
    def source(self) -> Any:
        """For a batch from a `Mixture`, the place of each row's buffer in its list, as int64.

        Otherwise `None`, as it is after `concat` with a batch that has none.
        """
        return self._system_columns.get("source")

    @property
    def masks(self) -> Mapping[str, Any]:
        """For each name in `offsets`, bools of shape `(n, k)` that are true for real steps.

        They are false where an offset leads past the episode's start or end, or past a cut. The
        keys are dotted names, and a field in a group can be looked up too. Without `offsets`, it is
        empty.
        """
        return OffsetMasks(self._masks or {}, _leaves(self) if self._masks else {})

    def ack(self) -> None:
        """End the lease of a batch from `Buffer.take`, and consume its items.

        After a take with `missing`, the items stay in the buffer. A second `ack` does nothing. If
        the call is interrupted, or the server does not answer, you can repeat it.

        Raises:
            ConflictError: The lease has ended, because it ran out or was released. Its items may
                have gone to another taker.
            InvalidRequestError: The batch is not from `take`, or was made by `select` or `concat`.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        _own_lease(self).ack()

    def release(self) -> None:
        """End the lease of a batch from `Buffer.take`, and return its items to their places.

        They keep their ids. If the lease has ended already, this does nothing.

        Raises:
            InvalidRequestError: The batch is not from `take`, or was made by `select` or `concat`.
            ReplayHubError: One of the errors of any call to a buffer, which `Buffer` lists.
        """
        _own_lease(self).release()

    def select(self, rows: Any) -> "Batch":
        """Pick some of the rows, such as one of a share's `parts`.

        Args:
            rows: A slice, row numbers, or a mask with a bool for each row. Numbers and masks may be
                lists, arrays or tensors. Negative numbers count from the end.

        Returns:
            A new `Batch` of those rows, in that order, without `parts`. Its arrays are copies, but
            its lists hold the same objects as this batch's. It keeps this batch's lease alive, but
            cannot end it.

        Raises:
            InvalidRequestError: `rows` is none of these, a number is out of range, or the mask has
                another length than the batch.
        """
        numbers = row_numbers(rows, len(self))
        batch = _map(self, lambda column: pick(column, numbers))
        batch.stale, batch.parts, batch._episode, batch._lease = (
            0,
            None,
            None,
            borrow([self._lease]),
        )
        return batch

    def keys(self) -> KeysView[str]:
        """List the fields, as a dict does.

        Returns:
            The names of the top-level fields.
        """
        return self.data.keys()

    def values(self) -> ValuesView[Any]:
        """List the fields' values, as a dict does.

        Returns:
            Each top-level field's column, or its dict or tuple of columns.
        """
        return self.data.values()

    def items(self) -> ItemsView[str, Any]:
        """List the fields with their values, as a dict does.

        Returns:
            A pair `(name, value)` for each top-level field.
        """
        return self.data.items()

    def torch(self, device: Any = "cpu") -> Self:
        """Convert the batch to PyTorch tensors of the same dtypes.

        On the CPU, the tensors share memory with this batch's arrays. Copies to a CUDA device go
        through pinned memory, and are queued on its current stream. On Apple's GPUs, which have no
        float64, `probabilities` and `priorities` stay on the CPU.

        Args:
            device: The device for the tensors, as a string or a `torch.device`.
                Defaults to `"cpu"`.

        Returns:
            A new `Batch` with the same lease, if any. Its `ids`, `step_ids` and `parts` are still
            NumPy arrays, its text and JSON are as they were, and its rows of variable length are
            lists of tensors.

        Raises:
            ModuleNotFoundError: PyTorch is not installed.
        """
        torch = import_torch()
        target = torch.device(device)
        batch = _map(self, _each_array(lambda array: to_tensor(array, torch)), _IDS)
        if target.type == "cpu" and batch.weights.is_cpu:
            return batch
        staying: tuple[str, ...] = _IDS
        if target.type == "mps":
            # Apple's GPUs have no float64.
            arrays = _row_arrays(batch).items()
            staying += tuple(name for name, array in arrays if array.dtype is torch.float64)
        return _map(batch, _each_array(lambda tensor: to_device(tensor, target, torch)), staying)

    def jax(self, device: Any = None) -> Self:
        """Convert the batch to JAX arrays.

        Unless `jax_enable_x64` is set, JAX has no 64-bit types. Then float64 is rounded to float32,
        and integers become 32 bits wide if all of them fit. On the CPU, the arrays may share memory
        with this batch's, so do not write to those afterwards.

        Args:
            device: A `jax.Device`, a sharding, or a name such as `"cpu"` or `"gpu:1"`. By default,
                JAX's default device.

        Returns:
            A new `Batch` with the same lease, if any. Its `ids`, `step_ids` and `parts` are still
            NumPy arrays, its text and JSON are as they were, and its rows of variable length are
            lists of arrays. Pass its `data` to a jitted function, and keep the ids outside.

        Raises:
            SchemaError: A 64-bit value does not fit the 32 bits that JAX would give it.
            InvalidRequestError: JAX has no device of that name.
            ModuleNotFoundError: JAX is not installed.
        """
        jax = import_jax()
        target = find_device(device, jax)
        names = {id(column): name for name, column in _row_arrays(self).items()}
        names |= {id(column): label(path) for path, column in _leaves(self).items()}

        def convert(column: Any) -> Any:
            what = names.get(id(column), "a mask")
            put = _each_array(lambda array: jax.device_put(narrowed(array, what, jax), target))
            return put(column)

        return _map(self, convert, _IDS)

    def pin_memory(self) -> Self:
        """Copy the batch into pinned memory. `DataLoader(pin_memory=True)` calls this.

        Returns:
            A new `Batch` like that of `torch()`, whose tensors are pinned.

        Raises:
            ModuleNotFoundError: PyTorch is not installed.
            RuntimeError: PyTorch has no accelerator to pin memory for.
        """
        return _map(self.torch(), _each_array(lambda tensor: tensor.pin_memory()), _IDS)

    def padded(
        self, name: str | Path, value: Any = 0, side: Literal["left", "right"] = "right"
    ) -> tuple[Any, Any]:
        """Pad the rows of a variable-length field to the length of the longest in the batch.

        Args:
            name: The field, as a key, a dotted name or a tuple of keys.
            value: The number to pad with. Defaults to `0`.
            side: Where the padding goes, `"left"` or `"right"`. Defaults to `"right"`.

        Returns:
            The padded array, and a mask that is true for the real values. After `torch()` or
            `jax()`, both are that library's arrays.

        Raises:
            KeyError: The batch has no such field.
            InvalidRequestError: The field does not hold numbers in rows of variable length, its
                dtype cannot hold `value`, or `side` is not allowed.
        """
        column = self[name]
        path = next((path for path, leaf in _leaves(self).items() if leaf is column), ())
        if (form := self._forms.get(path)) is None or form.text:
            raise InvalidRequestError(
                f"padded() needs rows of numbers whose length may vary, as in "
                f"Field('int32', (None,)), but {show(name)} is "
                f"{_kind(self, path, column) if path else 'a group of fields'}"
            )
        values, mask = pad(column, form, value, side)
        if isinstance(self.weights, np.ndarray):
            return values, mask
        if is_jax(self.weights):
            return beside(values, self.weights, label(path)), beside(mask, self.weights, "a mask")
        torch, device = import_torch(), self.weights.device
        return to_tensor(values, torch).to(device), to_tensor(mask, torch).to(device)

    def returns(self, gamma: float) -> Any:
        """Compute each step's discounted sum of the rewards from it to the episode's end.

        The batch must be one episode from `Buffer.sample_episodes` or `Buffer.episodes`. No
        bootstrap value is added for a truncated episode. If the reward has an axis of agents, so
        has the result, and each agent's sum stops at its own end.

        Args:
            gamma: The discount factor, from 0 to 1.

        Returns:
            One sum for each step, as float32, or as float64 if the reward is. After `torch()` or
            `jax()`, that library's array.

        Raises:
            InvalidRequestError: The batch is not one whole episode or has no reward, or `gamma` is
                not allowed.
        """
        if self._episode is None:
            raise InvalidRequestError(
                "returns() needs one whole episode, from sample_episodes() or episodes()"
            )
        reward, *flags = self._episode if isinstance(self._episode, list) else [self._episode]
        if not reward or reward not in self:
            raise InvalidRequestError(
                "returns() needs a reward, of one number per step or per agent, among the "
                "episode's fields"
            )
        if any(flag not in self for flag in flags):
            raise InvalidRequestError("returns() needs the agents' end flags among the fields")
        if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
            raise InvalidRequestError(f"gamma is {show(gamma)}, but must be from 0 to 1")
        column = self[reward]
        stored = to_array(column, reward)
        if isinstance(self._episode, list):
            sums = agents_returns(stored, [to_array(self[f], f) for f in flags], float(gamma))
        else:
            sums = episode_returns(stored, float(gamma))
        result = sums.astype(np.float64 if stored.dtype == np.float64 else np.float32)
        if isinstance(column, np.ndarray):
            return result
        if is_jax(column):
            return beside(result, column, "a return")
        return to_tensor(result, import_torch()).to(column.device)


def _own_lease(batch: Batch) -> Lease:
    if batch._lease is None or isinstance(batch._lease, Borrowed):
        refuse(batch._lease)
    return batch._lease


def _leaves(batch: Batch) -> dict[Path, Any]:
    leaves = flatten(batch.data) if batch.data else {}
    return {path: column for path, column in leaves.items() if column is not None}


def _row_arrays(batch: Batch) -> dict[str, Any]:
    """The batch's counterpart of `Rows.arrays()`."""
    named = ((name, getattr(batch, name)) for name in messages.PER_ROW_ARRAYS)
    return {name: array for name, array in named if array is not None} | batch._system_columns


def _kind(batch: Batch, path: Path, column: Any) -> str:
    if (form := batch._forms.get(path)) is not None:
        return f"{form.dtype_name}{list(form.shape[1:])}"
    return f"{str(column.dtype).removeprefix('torch.')}{list(column.shape[1:])}"


def _each_array(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def walk(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(walk, node))
        if isinstance(node, dict):
            return {key: walk(child) for key, child in node.items()}
        # The rest is text, or a part of a JSON value.
        return convert(node) if hasattr(node, "dtype") else node

    return walk


def _map(batch: _Batch, convert: Callable[[Any], Any], except_for: tuple[str, ...] = ()) -> _Batch:
    def walk(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: walk(child) for key, child in node.items()}
        if isinstance(node, tuple):
            return tuple(map(walk, node))
        return None if node is None else convert(node)

    result = object.__new__(type(batch))
    result.data, result.stale, result._episode = walk(batch.data), batch.stale, batch._episode
    result._forms, result._lease, result._missing = batch._forms, batch._lease, walk(batch._missing)
    result.parts, result.total_tokens = batch.parts, batch.total_tokens
    result._masks = walk(batch._masks)
    for name in messages.PER_ROW_ARRAYS:
        column = getattr(batch, name)
        setattr(result, name, column if column is None or name in except_for else convert(column))
    result._system_columns = {
        name: column if name in except_for else convert(column)
        for name, column in batch._system_columns.items()
    }
    return result


def assemble(
    data: Any, row_arrays: Sequence[Any], system_columns: dict[str, Any], stale: int = 0
) -> Batch:
    """`row_arrays` has an array or None for each of `PER_ROW_ARRAYS`."""
    batch = Batch()
    # Spelt out, since a loop over the names would take a twentieth of a learner's step.
    (
        batch.ids,
        batch.weights,
        batch.probabilities,
        batch.priorities,
        batch.times_sampled,
        batch.discounts,
        batch.mask,
        batch.step_ids,
        batch.is_first,
    ) = row_arrays
    batch.data, batch.stale, batch._episode = data, stale, None
    batch._forms, batch._system_columns = {}, system_columns
    batch.parts = batch.total_tokens = batch._missing = batch._lease = batch._masks = None
    return batch


def batch_of(
    rows: messages.Rows,
    adjust: Callable[[dict[Path, Any], NDArrayAny | None], None] | None = None,
) -> Batch:
    """`adjust` may change the fields and the discounts in place."""
    named = [getattr(rows, name) for name in messages.PER_ROW_ARRAYS]
    batch = assemble(
        None,
        [None if packed is None else unpack_owned(packed) for packed in named],
        {name: unpack_owned(packed) for name, packed in (rows.system_columns or {}).items()},
        rows.stale,
    )
    items: dict[Path, Any] = unpack_reply(rows.items)
    for path, column in items.items():
        if isinstance(column, Ragged):
            items[path], batch._forms[path] = column.tolist(), column.without_rows()
    if adjust is not None:
        adjust(items, batch.discounts)
    batch.data = unflatten(items)
    if rows.masks:
        batch._masks = unpack_reply(rows.masks)
    if rows.missing:
        batch._missing = unpack_reply(rows.missing)
    if (share := rows.share) is not None:
        ends = unpack_owned(share.part_sizes).cumsum()
        batch.parts = np.split(unpack_owned(share.part_rows), ends)[:-1]
        batch.total_tokens = share.total_tokens
    return batch


def split_episodes(batch: Batch, episodes: messages.EpisodeRows) -> list[Batch]:
    def episode(rows: slice) -> Batch:
        part = _map(batch, lambda column: column[rows].copy())
        part._episode = list(episodes.by_agent) or episodes.reward or ()
        return part

    edges = itertools.pairwise([0, *unpack_owned(episodes.lengths).cumsum().tolist()])
    return [episode(slice(start, stop)) for start, stop in edges if stop > start]


def concat(batches: Iterable[Batch]) -> Batch:
    """Join the rows of several batches into one batch.

    Each row keeps the weight and the probability that it had, so the weights are not normalized
    again.

    Args:
        batches: One or more batches with the same fields, all in NumPy, in PyTorch or in JAX.

    Returns:
        A new `Batch` that shares no memory with the others. It keeps their leases alive, but cannot
        end them, and it has no `parts`.

    Raises:
        InvalidRequestError: `batches` is empty, or holds something other than batches.
        SchemaError: The batches differ in their fields, shapes or dtypes, or only some of them have
            an attribute such as `discounts`.
    """
    parts = list(batches)
    if not parts or not all(isinstance(part, Batch) for part in parts):
        raise InvalidRequestError(f"concat needs one or more batches, but got {show(parts)}")
    return _concat(parts, None)


def _concat(parts: list[Batch], places: _Places) -> Batch:
    leaves = [_leaves(part) for part in parts]
    paths = dict.fromkeys(path for part in leaves for path in part)
    joined = Batch()
    data = {}
    for path in paths:
        columns = [part.get(path) for part in leaves]
        data[path] = _join(parts, columns, path, path, places)
    joined.data, joined._forms = unflatten(data), parts[0]._forms
    for name in messages.PER_ROW_ARRAYS:
        setattr(
            joined, name, _join(parts, [getattr(part, name) for part in parts], (), name, places)
        )
    # A batch from an older server lacks some, which must not keep it from joining the others.
    joined._system_columns = {
        name: _join(parts, [part._system_columns[name] for part in parts], (), name, places)
        for name in parts[0]._system_columns
        if all(name in part._system_columns for part in parts)
    }
    joined.stale, joined._episode = sum(part.stale for part in parts), None
    joined._missing, joined._lease = (
        _join_missing(parts, places),
        borrow([part._lease for part in parts]),
    )
    joined.parts = joined.total_tokens = None
    joined._masks = _join_masks(parts, places)
    return joined


def keep_shared(parts: Iterable[Batch], paths: Collection[Path]) -> None:
    """Take out those of these fields that any of the batches lacks."""
    leaves = [(part, _leaves(part)) for part in parts]
    if unshared := {path for path in paths if not all(path in own for _, own in leaves)}:
        for part, own in leaves:
            part.data = unflatten({path: own[path] for path in own if path not in unshared})


def interleave(parts: dict[int, Batch], source: NDArray[np.int64]) -> Batch:
    """Deal the rows of NumPy batches out by `source`. Nothing else may refer to the arguments."""
    if len(parts) == 1:
        (batch,) = parts.values()
    else:
        batch = _concat(list(parts.values()), [(source == place).nonzero()[0] for place in parts])
    batch._system_columns = batch._system_columns | {"source": source}
    return batch


def _join_masks(parts: list[Batch], places: _Places) -> dict[Path, Any] | None:
    masks = [part._masks or {} for part in parts]
    return {
        path: _join(parts, [own.get(path) for own in masks], (), f"masks[{dotted(path)!r}]", places)
        for path in dict.fromkeys(path for own in masks for path in own)
    } or None


def _join_missing(parts: list[Batch], places: _Places) -> dict[Path, Any] | None:
    """A batch from a buffer in which the field is not late has it in every row."""

    def mask(part: Batch, path: Path) -> Any:
        if part._missing and path in part._missing:
            return part._missing[path]
        if isinstance(part.weights, np.ndarray):
            return np.zeros(len(part), np.bool_)
        if is_jax(part.weights):
            return beside(np.zeros(len(part), np.bool_), part.weights, "a mask")
        return part.weights.new_zeros(len(part)).bool()

    late = dict.fromkeys(path for part in parts for path in part._missing or ())
    masks = {path: [mask(part, path) for part in parts] for path in late}
    return {path: _join(parts, own, (), "missing", places) for path, own in masks.items()} or None


def _join(
    parts: list[Batch], columns: list[Any], path: Path, what: Path | str, places: _Places
) -> Any:
    def kind_of(part: Batch, column: Any) -> str:
        if (form := part._forms.get(path)) is not None:
            return f"{form.dtype_name} of shape {form.shape[1:]}"
        return "missing" if column is None else f"{column.dtype} of shape {tuple(column.shape[1:])}"

    first = columns[0]
    if first is None and all(column is None for column in columns):
        return None
    # A mixture joins at every step, and putting dtypes into words would take most of that time.
    if type(first) is np.ndarray and all(
        type(c) is np.ndarray and c.dtype == first.dtype and c.shape[1:] == first.shape[1:]
        for c in columns
    ):
        return np.concatenate(columns) if places is None else scatter(columns, places)
    kinds = list(map(kind_of, parts, columns))
    for number, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise SchemaError(
                f"{describe(what)} is {kinds[0]} in batch 0, but {kind} in batch {number}"
            )
    if any(map(is_jax, columns)):
        if not all(map(is_jax, columns)):
            raise SchemaError(f"{describe(what)} is a JAX array in only some of the batches")
        return import_jax().numpy.concatenate(columns)
    if places is not None:
        return scatter(columns, places)
    if isinstance(first, list):
        # Copied, as arrays are: a write to the result must not reach the parts.
        own = _each_array(lambda row: row.clone() if hasattr(row, "clone") else row.copy())
        return own(list(itertools.chain.from_iterable(columns)))
    return (np.concatenate if isinstance(first, np.ndarray) else import_torch().cat)(columns)
