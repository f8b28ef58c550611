"""The releases that later code must stay compatible with, and how to run each one's own code.

`python scripts/releases.py` prepares them all. The tests and the benchmarks do that on first use.
"""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

# Their commits, oldest first. A new release needs only its commit here.
RELEASES = ("e13904a",)

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "releases"


def prepare(commit: str) -> Path:
    """Return a folder with the release's `client` and `server`, whose kernels are compiled.

    Raises LookupError if git cannot give that commit.
    """
    folder = HOME / commit
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / f"{commit}.lock"):
        if not folder.exists():
            _extract(commit, folder)
        # Numba keeps its cache beside the source, so the first start's work stays in this folder.
        if not (stamp := folder / f"compiled-{sys.implementation.cache_tag}").exists():
            start = [sys.executable, "-P", "-c", "import replayhub; replayhub.local().close()"]
            subprocess.run(start, env=os.environ | {"PYTHONPATH": python_path(folder)}, check=True)
            stamp.touch()
    return folder


def python_path(folder: Path) -> str:
    """The PYTHONPATH that puts a release ahead of the installed ReplayHub."""
    return os.pathsep.join(str(folder / part) for part in ("client", "server"))


def _extract(commit: str, folder: Path) -> None:
    command = ["git", "archive", "--format=zip", commit, "client", "server"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise LookupError(f"release {commit} comes from git, which is not installed") from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip()
        raise LookupError(f"release {commit} needs a clone with its history ({reason})") from None
    # Renamed into place, so that an interrupted run leaves no partial release.
    with tempfile.TemporaryDirectory(dir=HOME) as temporary:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(Path(temporary, commit))
        Path(temporary, commit).rename(folder)


if __name__ == "__main__":
    for release in RELEASES:
        print(prepare(release))
