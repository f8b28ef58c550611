"""Adds to the OpenAPI page what FastAPI cannot see: the API itself, and the msgspec types."""

import re
from typing import Any, get_type_hints

import msgspec
from fastapi import FastAPI
from msgspec import Struct

from replayhub.protocol import messages
from replayhub.protocol.commands import COMMANDS, Command
from replayhub.protocol.data.arrays import FieldSpec
from replayhub.protocol.data.dtypes import DTYPE_NAMES
from replayhub.protocol.data.fields import FIELD_DTYPES
from replayhub.protocol.data.ragged import TEXT_NAMES
from replayhub.protocol.errors import ErrorReply
from replayhub.protocol.limits import NAME_PATTERN

from ...core.config import CHANGEABLE, Config
from ...monitoring import item_reports, reports
from ...service.commands.dispatch import describe
from ...service.context import DEFAULT_TIMEOUT
from .. import management

_MANAGEMENT_TYPES = (
    *(ErrorReply, FieldSpec, management.Health, messages.InfoList, messages.Progress),
    *(reports.Overview, reports.Detail),
    *(item_reports.ItemPage, item_reports.ItemValue, item_reports.FieldReport),
)


def _content(name: str, *media_types: str) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{name}"}
    return {"content": {media_type: {"schema": schema} for media_type in media_types}}


def json_route(reply: type[Struct], request: str | None = None) -> dict[str, Any]:
    answer = {"description": "Success", **_content(reply.__name__, messages.JSON)}
    route: dict[str, Any] = {"responses": {"200": answer}}
    if request is not None:
        route["requestBody"] = {"required": True, **_content(request, messages.JSON)}
    return route


def _management_route(path: str, method: str, route: management.Route) -> dict[str, Any]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    in_query = [
        {"name": name, "in": "query", "schema": schema} for name, schema in route.parameters.items()
    ]
    described = json_route(get_type_hints(route.handler)["return"], route.body)
    if method == "PUT":
        described["responses"]["201"] = described["responses"]["200"]
    return {
        "tags": ["management"],
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "parameters": in_path + in_query,
        **described,
    }


def _command_route(command: Command[Any, Any]) -> dict[str, Any]:
    both = (messages.JSON, messages.MSGPACK)
    parameters: list[dict[str, Any]] = [{"name": "name", "in": "path", "required": True}]
    if command.waits:
        schema = {"type": "number", "minimum": 0, "default": DEFAULT_TIMEOUT}
        about = "Seconds to wait, or inf"
        parameters.append(
            {"name": "timeout", "in": "query", "schema": schema, "description": about}
        )
    return {
        "tags": [command.collection],
        "operationId": command.verb.replace("-", "_"),
        "summary": describe(command),
        "parameters": parameters,
        "requestBody": _content(command.request.__name__, *both),
        "responses": {"200": {"description": "Success", **_content(command.reply.__name__, *both)}},
    }


def _components() -> dict[str, Any]:
    used = [kind for command in COMMANDS.values() for kind in (command.request, command.reply)]
    _, schemas = msgspec.json.schema_components(
        [*used, *_MANAGEMENT_TYPES], ref_template="#/components/schemas/{name}"
    )
    dtypes = {"Leaf": (*DTYPE_NAMES, *TEXT_NAMES), "FieldSpec": FIELD_DTYPES}
    for name in ("Array", "Frames", "Leaf", "FieldSpec"):
        schemas[name]["properties"]["dtype"] = {"enum": list(dtypes.get(name, DTYPE_NAMES))}
    for name in ("Array", "Leaf"):
        schemas[name]["properties"]["data"] = {
            "description": "In msgpack: binary. In JSON: a list of numbers, or base64.",
            "anyOf": [{"type": "array"}, {"type": "string", "contentEncoding": "base64"}],
        }
    options = Config.model_json_schema(ref_template="#/components/schemas/{model}")
    schemas |= options.pop("$defs")
    changeable = {name: options["properties"][name] for name in CHANGEABLE}
    fields = {"type": "array", "items": {"$ref": "#/components/schemas/FieldSpec"}}
    options["properties"]["schema"] = fields
    schemas["Options"] = {**options, "examples": [{"kind": "prioritized", "capacity": 100_000}]}
    schemas["ChangeableOptions"] = {
        "type": "object",
        "properties": changeable,
        "additionalProperties": False,
        "examples": [{"min_size": 1000}],
    }
    return schemas


def complete(app: FastAPI) -> None:
    generate = app.openapi

    def document() -> dict[str, Any]:
        page = generate()
        page["paths"] = {
            path: {m.lower(): _management_route(path, m, route) for m, route in routes.items()}
            for path, routes in management.ROUTES.items()
        } | page["paths"]
        for command in COMMANDS.values():
            page["paths"][f"/v1/{command.collection}/{{name}}/{command.verb}"] = {
                "post": _command_route(command)
            }
        for path, methods in page["paths"].items():
            for route in methods.values():
                _finish(route, guarded=path != "/healthz")
        bearer = {"token": {"type": "http", "scheme": "bearer"}}
        page["components"] = {"schemas": _components(), "securitySchemes": bearer}
        return page

    app.openapi = document  # type: ignore[method-assign]


def _finish(route: dict[str, Any], *, guarded: bool) -> None:
    responses = route["responses"]
    responses.pop("422", None)
    responses["default"] = {"description": "An error", **_content("ErrorReply", messages.JSON)}
    if guarded:
        route["security"] = [{"token": []}, {}]
    for parameter in route.get("parameters", ()):
        if parameter["name"] == "name":
            parameter["schema"] = {"type": "string", "pattern": f"^{NAME_PATTERN}$"}
