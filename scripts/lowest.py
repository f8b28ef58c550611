"""Check the lower bounds in pyproject.toml: install them, then run the quick start and tests.

The base install and each extra get an environment of their own, which is removed afterwards.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "ignore::DeprecationWarning")
TEST_TOOLS = (
    *("httpx", "hypothesis", "msgpack", "pytest", "pytest-timeout", "pytest-xdist", "pyyaml"),
    *("scipy", "trustme"),
)
# What some extras' tests use besides, for environments and for the examples.
MORE_TOOLS = {
    "torchrl": ["gymnasium"],
    "ray": ["gymnasium", "torch"],
    "datasets": ["gymnasium", "torch"],
    "lerobot": ["h5py"],
    "zarr": ["h5py"],
}
_INTEGRATIONS = "tests/client/integrations"

# What Python runs in each environment. An extra that is missing here is an error.
CHECKS: dict[str, tuple[str, ...]] = {
    "base": (
        *PYTEST,
        "tests/client/async_client/test_surroundings.py::test_tls_and_a_host_name",
        "tests/client/sampling/test_sampling.py",
        "tests/server/api/test_http.py",
        "tests/server/cli/test_commands.py",
        "tests/server/persistence/test_journal.py",
        "tests/server/monitoring/test_metrics.py",
    ),
    "torch": (
        *PYTEST,
        f"{_INTEGRATIONS}/test_torch.py",
        "tests/client/test_published.py",
        # The first expects the words of a newer torch's own error. In torch 2.3, a spawned worker
        # often aborts as it exits, with any data set.
        *("-k", "not torch_says_what_is_missing and not 2-spawn"),
    ),
    "jax": (*PYTEST, f"{_INTEGRATIONS}/test_jax.py"),
    "gymnasium": (*PYTEST, f"{_INTEGRATIONS}/test_gymnasium.py"),
    "pettingzoo": (*PYTEST, f"{_INTEGRATIONS}/test_pettingzoo.py"),
    "sb3": (*PYTEST, f"{_INTEGRATIONS}/test_sb3.py"),
    "torchrl": (
        *PYTEST,
        f"{_INTEGRATIONS}/test_torchrl.py",
        f"{_INTEGRATIONS}/test_torchrl_trainers.py",
        # TorchRL 0.13 lacks the first option. With the second, it keeps a trajectory's id across
        # a reset, of which the adapter warns.
        *("-k", "not replay_write_mode and not reset_at_each_iter"),
    ),
    "ray": (*PYTEST, f"{_INTEGRATIONS}/test_ray.py"),
    "datasets": (
        *PYTEST,
        "tests/client/datasets",
        *("--ignore-glob=*minari*", "--ignore-glob=*lerobot*", "--ignore-glob=*zarr*"),
    ),
    "lerobot": (*PYTEST, "tests/client/datasets/test_lerobot.py"),
    "zarr": (*PYTEST, "tests/client/datasets/test_zarr.py"),
    "docs": ("scripts/reference.py",),
    "bench": (*PYTEST, "tests/project/test_benchmarks.py"),
    "dev": (*PYTEST, "--collect-only", "-q"),
}


class CheckError(Exception):
    pass


def lower_bounds(requirements: list[str]) -> dict[str, Version]:
    """By package. Each requirement that applies here must have one."""
    bounds: dict[str, Version] = {}
    for requirement in map(Requirement, requirements):
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name == "replayhub" or (marker and not marker.evaluate()):
            continue
        lowest = [Version(s.version) for s in requirement.specifier if s.operator == ">="]
        if not lowest:
            raise CheckError(f"{requirement} has no lower bound")
        bounds[name] = max(lowest)
    return bounds


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    if status := subprocess.run(command, cwd=cwd).returncode:
        raise CheckError(f"exit status {status} from: {' '.join(map(str, command))}")


def check(name: str, bounds: dict[str, Version], build_pins: Path, folder: Path) -> None:
    python = folder / "env" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    run(*UV, "venv", "--python", sys.executable, folder / "env")
    install = (*UV, "pip", "install", "--python", python)
    # Editable, so that the tests and the quick start share their compiled kernels.
    project = ("--editable", "." if name == "base" else f".[{name}]")
    run(*install, "--resolution", "lowest-direct", "--build-constraint", build_pins, *project)

    listing = (*UV, "pip", "list", "--python", python, "--format", "json", "--exclude-editable")
    packages = json.loads(subprocess.check_output(listing))
    installed = {str(canonicalize_name(p["name"])): Version(p["version"]) for p in packages}
    for package, bound in bounds.items():
        if Version(installed[package].public) != bound:
            raise CheckError(f"{package}>={bound} is declared, but {installed[package]} is lowest")

    # Before the tests' tools are there, since they could hide a dependency that is not declared.
    readme = (ROOT / "README.md").read_text("utf-8")
    (folder / "quick_start.py").write_text(re.findall(r"(?s)```python\n(.*?)```", readme)[0])
    run(python, "quick_start.py", cwd=folder)
    if list(ROOT.glob(f"client/replayhub/integrations/{name}*")):
        run(python, "-c", f"import replayhub.integrations.{name}", cwd=folder)

    pins = write_pins(folder / "installed.txt", installed)
    run(*install, "--constraint", pins, *TEST_TOOLS, *MORE_TOOLS.get(name, ()))
    run(python, *CHECKS[name])


def write_pins(path: Path, versions: dict[str, Version]) -> Path:
    path.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))
    return path


def main() -> int:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project = config["project"]
    declared = {"base": project["dependencies"], **project["optional-dependencies"]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default, all of: {' '.join(declared)}")
    names = parser.parse_args().names or list(declared)
    if unchecked := [name for name in names if name not in declared or name not in CHECKS]:
        parser.error(f"there is no check for {', '.join(unchecked)}")

    outcomes = {}
    with tempfile.TemporaryDirectory() as shared:
        # Another version of Numba would replace the checkout's own compiled kernels.
        os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(shared, "kernels")))
        build = lower_bounds(config["build-system"]["requires"])
        build_pins = write_pins(Path(shared, "build.txt"), build)
        for name in names:
            print(f"== {name}", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                try:
                    check(name, lower_bounds(declared[name]), build_pins, Path(folder))
                    outcomes[name] = "ok"
                except CheckError as error:
                    outcomes[name] = f"FAILED: {error}"
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}")
    return int(set(outcomes.values()) != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
