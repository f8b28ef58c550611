import msgspec
import pytest

from replayhub import Field, SchemaError
from replayhub.protocol.data.schema import Schema, item_values
from replayhub.protocol.limits import MAX_LATE_FIELDS

pytestmark = pytest.mark.also_on_disk

LATE = Field("float32", late=True)
SCHEMA = Schema.from_tree({"reward": LATE, "x": Field("int64")})


def test_a_spec_mentions_late_only_if_it_is_true():
    assert msgspec.json.encode(SCHEMA.specs()) == (
        b'[{"path":["reward"],"dtype":"float32","shape":[],"late":true},'
        b'{"path":["x"],"dtype":"int64","shape":[]}]'
    )
    assert Schema.from_specs(SCHEMA.specs()) == SCHEMA
    assert Field("float32") != LATE
    assert repr(SCHEMA) == "{'reward': Field('float32', (), late=True), 'x': Field('int64', ())}"


def test_only_late_fields_may_be_left_out():
    def conform(**item):
        return SCHEMA.conform(item_values(item, SCHEMA, 0), (), "b")

    assert conform(x=1) == {("x",): 1}
    with pytest.raises(SchemaError, match="'x' is missing"):
        conform(reward=1)
    with pytest.raises(SchemaError, match="did you mean 'reward'"):
        conform(x=1, rewrd=1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Field("int8", late="no"), "must be True or False"),
        (lambda: Field("json", (None,)), "json has no shape"),
        (lambda: Schema.from_tree({"reward": LATE}), "every field is late"),
        (
            lambda: Schema.from_tree({"x": Field("bool"), "y": (LATE,) * (MAX_LATE_FIELDS + 1)}),
            "33 fields are late, but the limit is 32",
        ),
    ],
)
def test_a_schema_that_cannot_work_is_refused(make, cause):
    with pytest.raises(SchemaError, match=cause):
        make()
