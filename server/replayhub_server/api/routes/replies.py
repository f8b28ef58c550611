"""JSON replies of the routes that FastAPI serves."""

from typing import Any

import msgspec
from fastapi import Response
from msgspec import Struct

from replayhub.protocol import messages


def json_reply(content: Struct | dict[str, Any], status: int = 200) -> Response:
    return Response(msgspec.json.encode(content) + b"\n", status, media_type=messages.JSON)
