"""Every public name, parameter, command and flag of a release is still there."""

import json

import pytest

import replayhub
from compatibility.portable.surface import REQUIRED, UNSTATED, as_json, parameters

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_parameters(old, new):
    """The names of the parameters by which a call that was right could now fail, or differ."""
    today = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind == "VAR_KEYWORD":
            # It may have become named parameters. Other tests pass the options that it took.
            continue
        if name not in today:
            yield name
            continue
        new_place, new_kind, new_default = today[name]
        moved = kind in POSITIONAL and new_place != place
        same_default = default == new_default or (default == UNSTATED and new_default != REQUIRED)
        narrowed = new_kind not in (kind, "POSITIONAL_OR_KEYWORD")
        if moved or narrowed or not (same_default or default == REQUIRED):
            yield name
    known = {name for name, _, _ in old}
    yield from (name for name, _, default in new if default == REQUIRED and name not in known)


def breaks(old, new):
    for name, entry in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif all(isinstance(e, dict) and "parameters" in e for e in (entry, new[name])):
            changed = broken_parameters(entry["parameters"], new[name]["parameters"])
            yield from (f"{name} changed its parameter {parameter}" for parameter in changed)
        elif new[name] != entry:
            yield f"{name} was {entry}, and is {new[name]}"


@pytest.fixture(scope="module")
def surface(release, tmp_path_factory):
    return json.loads(release.run("surface", cwd=tmp_path_factory.getbasetemp()))


def test_the_public_surface_is_still_there(surface):
    assert {
        "replayhub.Buffer.sample",
        "replayhub.Batch.weights",
        "replayhub.SchemaError.<subclass of InvalidRequestError>",
        "replayhub.datasets.Summary.steps",
        "replayhub.integrations.ray.launch",
        "replayhub import --evict",
        "replayhub serve --port from REPLAYHUB_PORT",
    } <= surface.keys()
    assert list(breaks(surface, json.loads(as_json()))) == []


def test_local_still_takes_the_flags_of_serve(surface):
    flags = [name.split()[2] for name in surface if name.startswith("replayhub serve --")]
    settings = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    assert "max_memory" in settings
    taken = {name: kind for name, kind, _ in parameters(replayhub.local)["parameters"]}
    assert "VAR_KEYWORD" in taken.values() or settings <= taken.keys()


@pytest.mark.parametrize(
    ("call", "broken"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, []),
        (lambda a=0, b=1, c=2, **more: 0, []),
        (lambda b, a, *, c=2: 0, ["a", "b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, /, b=1, *, c=2: 0, ["a"]),
        (lambda a, b=1, *, c=3: 0, ["c"]),
        (lambda a, b=1, **options: 0, ["c"]),
        (lambda a, b=1, *, c=2, d: 0, ["d"]),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(call, broken):
    old = parameters(lambda a, b=1, *, c=2, **options: 0)["parameters"]
    assert list(broken_parameters(old, parameters(call)["parameters"])) == broken
