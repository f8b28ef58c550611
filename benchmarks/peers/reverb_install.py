"""Reverb's own environment: it needs an older NumPy, and Python 3.11 on Linux."""

import shutil
import subprocess
import sys

from machinery import ROOT

VERSION = "0.14.0"
REQUIREMENTS = (f"dm-reverb[tensorflow]=={VERSION}", "numpy<2")
HOME = ROOT / "build" / "reverb"
PYTHON = HOME / "bin" / "python"


def ensure() -> None:
    """Call it before entering the namespace, from which no package index can be reached."""
    stamp, wanted = HOME / ".installed", " ".join(REQUIREMENTS)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    base = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
    if base is None:
        raise OSError("it needs python3.11 on PATH")
    print(f"Installing Reverb and TensorFlow in {HOME}, once. They take about 2 GB.")
    subprocess.run([base, "-m", "venv", HOME], check=True)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *REQUIREMENTS], check=True)
    stamp.write_text(wanted)
