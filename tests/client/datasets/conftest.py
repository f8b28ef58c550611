import h5py
import numpy as np
import pytest

from copies import use_small_pages
from replayhub.datasets import _columns


@pytest.fixture
def write(tmp_path):
    """Write arrays, named with "/" between the levels, as HDF5 or by the suffix as .npz."""

    def write(arrays, name="data.h5", **options):
        path = tmp_path / name
        if path.suffix == ".npz":
            (np.savez_compressed if options else np.savez)(path, **arrays)
            return path
        with h5py.File(path, "w") as file:
            for key, array in arrays.items():
                if isinstance(array, h5py.ExternalLink | h5py.SoftLink) or not np.ndim(array):
                    file[key] = array
                else:
                    file.create_dataset(key, data=array, **options)
        return path

    return write


@pytest.fixture
def chunk_rows(monkeypatch):
    """Make small files span many chunks."""

    def chunk_rows(rows):
        monkeypatch.setattr(_columns, "_CHUNK_ROWS", rows)
        use_small_pages(monkeypatch, 1 << 10)

    return chunk_rows


@pytest.fixture
def stored():
    """Every item's fields, oldest first."""
    return lambda buffer: buffer.get(buffer.ids())
