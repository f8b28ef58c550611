"""The fields that LeRobot's dotted names become."""

from collections.abc import Collection

# The importer takes everything under `next` for the next state.
_OUTCOMES = {"next.reward": "reward", "next.done": "done", "next.success": "success"}


def table_keys(names: Collection[str]) -> dict[str, str]:
    """For each name, its key in an episode's table, with "/" between the levels."""
    plain = {name: name.replace(".", "/") for name in names}
    plain |= {old: new for old, new in _OUTCOMES.items() if old in names and new not in names}
    leaves = set(plain.values())
    keys: dict[str, str] = {}
    for name, nested in plain.items():
        key, *rest = nested.split("/")
        for part in rest:
            # A field cannot have both values and members: beside `action`, it is `action_joint`.
            key += f"_{part}" if key in leaves else f"/{part}"
        while key in keys.values() or (key != nested and key in leaves):
            key += "_"
        keys[name] = key
    return keys
