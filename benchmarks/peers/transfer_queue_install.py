"""A folder with TransferQueue, and with those of its dependencies that the benchmarks lack."""

import subprocess
import sys

from machinery import ROOT

VERSION = "0.1.11"
REQUIREMENTS = (f"TransferQueue=={VERSION}", "omegaconf==2.4.0", "pyzmq==27.3.0")
HOME = ROOT / "build" / "transferqueue"


def ensure() -> None:
    """Call it before entering the namespace, from which no package index can be reached."""
    stamp, wanted = HOME / ".installed", " ".join((*REQUIREMENTS, sys.implementation.cache_tag))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing TransferQueue in {HOME}, once.")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", "--upgrade", "--target", HOME, *REQUIREMENTS], check=True)
    stamp.write_text(wanted)
