"""From a request to the name and the fingerprint of its record. The store sees only these hashes."""

import hashlib
import re
import uuid
from collections.abc import Iterable, Sequence

Identity = str | bytes | int | uuid.UUID

_LONGEST_KEY = 255
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*)"')
_ESCAPE = re.compile(r"\\(.)")
_DIGEST_SIZE = hashlib.sha256().digest_size


def parse_key(values: Sequence[str]) -> str | None:
    """The key in a request's one header: a structured-field string, or bare. None if it is malformed."""
    if len(values) != 1:
        return None
    key = values[0].strip(" \t")
    if key.startswith('"'):
        if not (quoted := _QUOTED.fullmatch(key)):
            return None
        key = _ESCAPE.sub(r"\1", quoted[1])
    return key if 0 < len(key) <= _LONGEST_KEY and key.isascii() and key.isprintable() else None


def _digest(*parts: str | bytes) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.digest()


def record_name(caller: object, key: str) -> bytes:
    # The text of any other object may differ between two attempts, which would then both run.
    if not isinstance(caller, Identity):
        raise TypeError(f"caller must return a str, bytes, int, UUID or None, not a {type(caller).__name__}")
    return _digest(caller if isinstance(caller, bytes) else str(caller), key)


def fingerprint(key: str, target: Sequence[str | bytes], bodies: Iterable[bytes]) -> bytes:
    """One digest for each form of the body. The key salts it, so the store's reader cannot guess bodies."""
    return b"".join(_digest(key, *target, body) for body in bodies)


def same_request(ours: bytes, theirs: bytes) -> bool:
    return any(ours[start : start + _DIGEST_SIZE] in theirs for start in range(0, len(ours), _DIGEST_SIZE))
