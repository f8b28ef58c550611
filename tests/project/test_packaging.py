"""What a user installs works on its own, away from the checkout and without torch."""

import importlib.metadata
import sys
import tarfile
import tomllib
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import replayhub
from programs import ROOT, python_blocks, require, run, serving

CONSTRAINTS = ROOT / "constraints.txt"


def installs(test):
    # A first download can be slow.
    return pytest.mark.packaging(pytest.mark.timeout(600)(test))


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist, so it also shows that the sdist is complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return folder


def install(requirement, folder):
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    pins = ["--constraint", CONSTRAINTS, "--build-constraint", CONSTRAINTS]
    run(*pip, "install", "--no-compile", *pins, requirement, cwd=folder)
    installed = [line.partition("==")[0] for line in run(*pip, "freeze", cwd=folder).splitlines()]
    assert "torch" not in installed
    return python.parent


@installs
def test_wheel_installs(dist, tmp_path):
    (wheel,) = dist.glob("*.whl")
    programs = install(wheel, tmp_path)
    with (
        serving(programs / "replayhub", "serve", "--port", "0", cwd=tmp_path) as url,
        replayhub.Client(url) as client,
    ):
        assert client.buffers() == []
    quick_start = python_blocks(ROOT / "README.md")[0]
    assert "1000 items" in run(programs / "python", "-c", quick_start, cwd=tmp_path)


@installs
def test_git_url_installs(tmp_path):
    # A repository of its own, so that edits that are not committed yet are tested too.
    repository = tmp_path / "replayhub.git"
    run(require("git"), "init", "--bare", repository, cwd=tmp_path)
    git = ["git", "--git-dir", repository, "--work-tree", ROOT]
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message", "Test", cwd=ROOT)
    programs = install(f"git+{repository.as_uri()}", tmp_path)
    assert replayhub.__version__ in run(programs / "replayhub", "--version", cwd=tmp_path)
    # Serving would compile the kernels once more, so only see that nothing is missing.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    installed = {path.relative_to(packages) for path in packages.glob("replayhub*/**/*.*")}
    for source in (ROOT / "client", ROOT / "server"):
        files = {path.relative_to(source) for path in source.rglob("[!.]*.*")}
        assert {path for path in files if "__pycache__" not in path.parts} <= installed


@installs
def test_the_lowest_versions_of_the_base_install_work():
    assert run(sys.executable, "scripts/lowest.py", "base", cwd=ROOT).endswith("base: ok\n")


@installs
@pytest.mark.parametrize("system", ["x86_64-apple-darwin", "aarch64-apple-darwin", "windows"])
def test_the_pins_have_wheels_for_other_systems(system):
    compile_ = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml"]
    flags = ["--python-platform", system, "--python-version", "3.11", "--only-binary", ":all:"]
    assert "numba==" in run(*compile_, *flags, "--constraint", CONSTRAINTS.name, cwd=ROOT)


def test_archives_hold_the_packages_and_nothing_else(dist):
    source = {
        path.relative_to(ROOT).as_posix()
        for folder in ("client", "server")
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names == source | {".gitignore", "PKG-INFO", "README.md", "pyproject.toml"}
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == {name.partition("/")[2] for name in source}


def test_constraints_pin_everything_that_is_installed():
    lines = [line for line in CONSTRAINTS.read_text().splitlines() if line and line[0] != "#"]
    pins = {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in map(Requirement, lines)
        if not pin.marker or pin.marker.evaluate()
    }
    config = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    extras = config["project"]["optional-dependencies"]
    wanted = [*config["build-system"]["requires"], *config["project"]["dependencies"]]
    for requirements in extras.values():
        wanted += requirements

    seen = {"replayhub"}
    while wanted:
        requirement = Requirement(wanted.pop())
        name = canonicalize_name(requirement.name)
        if name in seen or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        seen.add(name)
        assert name in pins, f"constraints.txt does not pin {name}"
        assert requirement.specifier.contains(pins[name]), f"{requirement} excludes its pin"
        for installed in importlib.metadata.distributions(name=name):
            wanted += installed.requires or []
