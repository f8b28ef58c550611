"""The server's settings, whether they come from flags, variables or `replayhub.local()`."""

import ipaddress
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FilePath, SecretStr, ValidationError

from replayhub.protocol.errors import InvalidRequestError, show, suggest
from replayhub.protocol.limits import check_token

from ..core.config import ByteCount, describe


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    url_file: Path | None = None
    data_dir: Path = Path("replayhub-data")
    config: Path | None = None
    token: SecretStr | None = None
    read_token: SecretStr | None = None
    allow_no_token: bool = False
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    max_memory: ByteCount | None = None
    max_in_flight: ByteCount | None = None
    snapshot_interval: Annotated[float, Field(ge=0)] = 600
    keep_snapshots: Annotated[int, Field(ge=1)] = 2


def parse_settings(values: Mapping[str, Any]) -> Settings:
    for name, value in values.items():
        if name not in Settings.model_fields:
            hint = suggest(name, Settings.model_fields)
            raise InvalidRequestError(f"there is no setting {show(name)}{hint}")
        if name in ("token", "read_token") and value is not None:
            check_token(value, name)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise InvalidRequestError(describe(error, "setting")) from None
    if settings.read_token and settings.token in (None, settings.read_token):
        raise InvalidRequestError("--read-token needs a --token that differs from it")
    if settings.tls_key and not settings.tls_cert:
        raise InvalidRequestError("--tls-key needs --tls-cert")
    if not (settings.token or settings.allow_no_token or is_loopback(settings.host)):
        raise InvalidRequestError(
            f"listening on {show(settings.host)} without a token lets anyone who can reach it "
            "read and change every buffer: set --token, or pass --allow-no-token"
        )
    return settings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
