"""Policies from a file."""

import json
import os
import tomllib
from pathlib import Path

from hedgerow._base.errors import ConfigError
from hedgerow._policy.files import service_config, toml
from hedgerow._policy.files.limits import check_limits
from hedgerow._policy.settings import Policy

LARGEST_FILE = 1_000_000


def load(path: str | os.PathLike[str]) -> dict[str, Policy]:
    file = Path(path)
    with file.open("rb") as stream:
        return parse(file, stream.read(LARGEST_FILE + 1))


def parse(file: Path, data: bytes) -> dict[str, Policy]:
    try:
        return _read(file, data)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _read(file: Path, data: bytes) -> dict[str, Policy]:
    if len(data) > LARGEST_FILE:
        raise ConfigError("the file is over the limit of 1 MB")
    kind = file.suffix[1:].upper()
    if kind not in ("TOML", "JSON"):
        raise ConfigError("the name must end in .toml, or in .json for a gRPC service config")
    try:
        text = data.decode("utf-8-sig" if kind == "TOML" else json.detect_encoding(data))
        check_limits(text)
        if kind == "TOML":
            return toml.policies(tomllib.loads(text))
        return service_config.policies(json.loads(text, object_pairs_hook=_without_repeats), file)
    except ConfigError:
        raise
    except UnicodeDecodeError as error:
        raise ConfigError(f"byte {error.start} is not valid text; save the file as UTF-8") from None
    except ValueError as error:
        raise ConfigError(f"not valid {kind}: {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members:
            raise ConfigError(f"the key {key!r} appears twice in one object")
        members[key] = value
    return members
