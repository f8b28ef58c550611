"""Arrays as torch tensors. torch is imported on first use."""

from types import ModuleType
from typing import Any

import numpy as np

from ..protocol.data.dtypes import name_of
from ..protocol.interrupts import unless_interrupt
from .jax_arrays import is_jax


def import_torch() -> ModuleType:
    try:
        import torch
    except unless_interrupt(ModuleNotFoundError) as error:
        raise ModuleNotFoundError(
            "tensors need PyTorch, which is not installed: pip install torch", name="torch"
        ) from error
    return torch


def to_tensor(value: Any, torch: ModuleType) -> Any:
    """A tensor that shares the array's memory."""
    if not isinstance(value, np.ndarray):
        # A JAX array is copied, since nothing may write to it.
        return to_tensor(np.array(value), torch) if is_jax(value) else value
    if name_of(value.dtype) == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def to_device(tensor: Any, device: Any, torch: ModuleType) -> Any:
    if device.type != "cuda" or not tensor.is_cpu:
        # A copy to the CPU that did not block could be read before it has arrived.
        return tensor.to(device)
    torch.cuda.init()  # Without CUDA, this has the error that says so.
    # So that pinning opens no context on another GPU.
    with torch.cuda.device(device):
        # The pinned copy may be dropped at once: torch reuses its memory only after the transfer.
        return tensor.pin_memory().to(device, non_blocking=True)
