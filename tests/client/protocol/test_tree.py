import pytest

from replayhub import SchemaError
from replayhub.protocol.data import tree

PATHS = [("obs", "a"), ("obs", "b", 0), ("obs", "b", 1), ("obs.a",), ("x", "y.z"), ("x.y", "z")]


@pytest.mark.parametrize(
    ("names", "places"),
    [
        ([], []),
        (["obs"], [0, 1, 2]),
        (["obs.a"], [3]),
        ([("obs", "a")], [0]),
        (["obs.b.1", "x", "obs.b"], [1, 2, 4]),
    ],
)
def test_selected_fields_come_once_and_in_the_schemas_order(names, places):
    assert tree.select(PATHS, *names) == [PATHS[place] for place in places]


@pytest.mark.parametrize(
    ("name", "complaint"), [("x.y.z", "may mean any of"), ("obs.bb", "did you mean 'obs.b'")]
)
def test_a_name_must_mean_one_field_or_group(name, complaint):
    with pytest.raises(SchemaError, match=complaint):
        tree.select(PATHS, "obs", name)


def test_many_names_are_not_each_compared_with_every_field(monkeypatch):
    paths, dotted, calls = [("obs", f"x{number}") for number in range(500)], tree.dotted, []
    monkeypatch.setattr(tree, "dotted", lambda path: calls.append(path) or dotted(path))
    assert tree.select(paths, *map(dotted, paths)) == paths
    assert len(calls) < 3 * len(paths)
