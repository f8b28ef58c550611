"""What an older server says of the things that this SDK has and it lacks."""

import re

from ..protocol.errors import ReplayHubError, naming_server

# Each is the start of a message. Those of a release never change.
_LACKS = {
    r"there is no (call '[\w-]+')": r"\1",
    r"there is no (option '(group_by|group_size|group_timeout|drop_if_equal)')": r"\1",
    r"there is no (option '(max_deliveries|min_version)')": r"\1",
    r"option 'capacity' is fixed when": "way to change a capacity",
    r"there is no option 'inheritance'": "replace_shard",
    r"there is no (role 'version')": r"\1",
    r"the body is not a msgpack (get|epoch) request.* field `(\w+)`": r"option '\2' for \1",
    r"the body is not a msgpack .* unknown field `(burn_in|offsets|pad_mode)`": r"option '\1'",
    r"the body is not a msgpack snapshot request.* field `name`": "names for snapshots",
    r"schema must be .* unknown field `late`": "late fields",
    r"field .* has dtype 'json', but must be one of": "json fields",
    r".*Invalid enum value 'structure'": "published trees with lists, integer keys or None",
}


def advise_upgrade(error: ReplayHubError, url: str) -> ReplayHubError:
    """The server's own message would send the user looking for a misspelling."""
    for pattern, lack in _LACKS.items():
        if match := re.match(pattern, str(error)):
            advice = type(error)(
                f"the server at {url} is older than this SDK, and has no {match.expand(lack)}: "
                "upgrade the server"
            )
            return naming_server(url, advice)
    return error
