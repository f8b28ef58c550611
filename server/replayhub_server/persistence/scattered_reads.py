"""Many reads in one compiled call. From Python, each would hand the GIL over and wait for it."""

import os
import sys

import numpy as np
from numba import types

from replayhub.protocol.data.dtypes import NDArrayAny

from ..core.kernels import Ints, kernel

if sys.platform == "linux":
    _I4, _I8, _WILL_NEED = types.int32, types.int64, os.POSIX_FADV_WILLNEED
    _advise = types.ExternalFunction("posix_fadvise", _I4(_I4, _I8, _I8, _I4))
    _pread = types.ExternalFunction("pread", _I8(_I4, types.uint64, _I8, _I8))

    @kernel("i8[::1](i8[::1], i8[::1], i8[::1], i8[::1], u1[::1])")
    def try_to_read(files: Ints, offsets: Ints, sizes: Ints, starts: Ints, out: NDArrayAny) -> Ints:
        """How many bytes each read has put at its start in `out`. It checks no bounds."""
        # The disk then works on all of them at once.
        for i in range(len(files)):
            _advise(files[i], offsets[i], sizes[i], _WILL_NEED)
        done = np.empty(len(files), np.int64)
        for i in range(len(files)):
            target = out.ctypes.data + np.uint64(starts[i])
            done[i] = max(_pread(files[i], target, sizes[i], offsets[i]), 0)
        return done

else:

    def try_to_read(files: Ints, offsets: Ints, sizes: Ints, starts: Ints, out: NDArrayAny) -> Ints:
        """The caller reads whatever is left."""
        return np.zeros(len(files), np.int64)
