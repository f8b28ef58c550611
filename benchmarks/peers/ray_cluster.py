"""A local Ray cluster, for the peers that run in Ray's actors."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from machinery import BENCHMARKS, isolation


@contextlib.contextmanager
def cluster(*import_paths: Path, **options: Any) -> Iterator[None]:
    isolation.require()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # By default its workers yield the CPU to every other process.
    os.environ.update(RAY_worker_niceness="0")
    # Ray's workers inherit it, and import the actors' modules by their names.
    paths = [str(BENCHMARKS), os.environ.get("PYTHONPATH"), *map(str, import_paths)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with (
        tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder,
        # Ray keeps settings and a token in the home folder.
        mock.patch.dict(os.environ, HOME=folder),
    ):
        import ray

        # "local" never joins a cluster that is running already.
        ray.init(
            "local",
            include_dashboard=False,
            logging_level="error",
            log_to_driver=False,
            object_store_memory=256 << 20,
            _temp_dir=folder,
            **options,
        )
        try:
            yield
        finally:
            ray.shutdown()
