"""Tells apart the callers that a rate limiter counts separately."""

import hashlib
import os
from collections.abc import Hashable, Mapping
from typing import Any

from hedgerow._policy.settings import RateLimit

CREDENTIAL_HEADERS = (
    *("authorization", "x-api-key", "api-key", "apikey", "x-goog-api-key"),
    *("ocp-apim-subscription-key", "x-auth-token", "private-token"),
)

_SALT = os.urandom(16)


def tenant_of(headers: Mapping[str, Any], settings: RateLimit | None) -> Hashable:
    """Text is digested, so that no credential outlives its call."""
    by = settings.by if settings else None
    if by is None:
        tenant: Hashable = repr([headers.get(name) for name in CREDENTIAL_HEADERS])
    else:
        tenant = repr(headers.get(by, headers.get(by.lower()))) if isinstance(by, str) else by(headers)
    if isinstance(tenant, str):
        return hashlib.blake2b(tenant.encode(errors="replace"), key=_SALT, digest_size=16).digest()
    hash(tenant)  # so that an unhashable tenant raises when the call starts, and not in the line
    return tenant
