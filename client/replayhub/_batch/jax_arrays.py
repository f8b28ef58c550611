"""Arrays as JAX arrays. JAX is imported on first use."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from ..protocol.data.dtypes import NDArrayAny, cast
from ..protocol.data.values import to_array
from ..protocol.errors import InvalidRequestError, SchemaError, show
from ..protocol.interrupts import unless_interrupt
from .masks import OffsetMasks


def import_jax() -> ModuleType:
    try:
        jax = importlib.import_module("jax")
    except unless_interrupt(ModuleNotFoundError) as error:
        raise ModuleNotFoundError(
            "batch.jax() needs JAX, which is not installed: pip install jax", name="jax"
        ) from error
    return _with_masks(jax)


@functools.cache
def _with_masks(jax: ModuleType) -> ModuleType:
    """Lets jitted functions take `batch.masks`."""
    try:
        jax.tree_util.register_pytree_node_class(OffsetMasks)
    except unless_interrupt(ValueError):
        return jax  # Another thread has just registered it.
    return jax


def is_jax(value: object) -> bool:
    # Whoever holds such an array has imported JAX already.
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def find_device(device: Any, jax: ModuleType) -> Any:
    """A name such as "gpu" or "gpu:1" as a device. JAX itself takes no names."""
    if not isinstance(device, str):
        return device
    platform, _, number = device.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(number or 0)]
    except unless_interrupt(RuntimeError, ValueError, IndexError) as error:
        raise InvalidRequestError(f"JAX has no device {show(device)}: {error}") from None


def narrowed(value: Any, what: str, jax: ModuleType) -> Any:
    """In the dtype that JAX would give it. JAX's own cast lets integers wrap without a word."""
    if is_jax(value):
        return value
    array: NDArrayAny = to_array(value, what)
    if array.dtype.itemsize < 8:
        return array
    narrow, lost = cast(array, jax.dtypes.canonicalize_dtype(array.dtype))
    if lost is not None:
        raise SchemaError(
            f"{what} holds {lost}, which does not fit the {narrow.dtype} that JAX makes of "
            f"{array.dtype}: call jax.config.update('jax_enable_x64', True), or leave such a "
            "field out with fields="
        )
    return narrow


def beside(array: NDArrayAny, model: Any, what: str) -> Any:
    """As a JAX array that can be computed with `model`."""
    jax, devices = import_jax(), model.devices()
    device = next(iter(devices)) if len(devices) == 1 else None
    return jax.device_put(narrowed(array, what, jax), device)
