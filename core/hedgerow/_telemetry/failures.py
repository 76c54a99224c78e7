"""The `error.type` of a failed attempt or call: one of a few names, and never a message."""

import errno
import re
import socket
import ssl

from hedgerow._base.outcome import Outcome, errors_behind
from hedgerow._telemetry.providers import Protocol, type_name

# grpcio gives all of these as UNAVAILABLE, and only its details tell them apart. A server can relay the same
# words, so they serve for telemetry and never as proof that a request was not sent.
_GRPC_DETAILS = {
    "dns_failed": re.compile(r"DNS resolution failed|errors resolving"),
    "connection_refused": re.compile(r"(failed to connect|connections) to all .*Connection refused"),
    "tls_failed": re.compile(r"(failed to connect|connections) to all .*(?i:\b(ssl|tls)|certificate|verif)"),
    "connect_failed": re.compile(r"(failed to connect|connections) to all "),
}
_DETAILS_READ = 500


def failure_name(protocol: Protocol, outcome: Outcome | None, error: BaseException | None) -> str | None:
    """None for a success, and for an attempt that was cancelled."""
    if outcome is None:
        return None if error is None else type_name(error)
    if outcome.result in ("ok", "cancelled"):
        return None
    if error is not None and not outcome.out_of_time:
        if protocol == "grpc" and outcome.status == "UNAVAILABLE" and (name := _from_details(error)):
            return name
        # If the request left, a connect error among its causes belongs to an earlier call of the caller's.
        never_left = outcome.unsent or outcome.result == "local"
        if protocol == "http" and (name := _from_causes(error)) and (never_left or name == "tls_failed"):
            return name
    if outcome.status is not None and (outcome.result == "status" or error is None):
        return "rate_limited" if outcome.status == 403 and outcome.rate_limited else str(outcome.status)
    return None if error is None else type_name(error)


def _from_details(error: BaseException) -> str | None:
    details = (getattr(error, "details", str)() or "")[:_DETAILS_READ]
    return next((name for name, words in _GRPC_DETAILS.items() if words.match(details)), None)


def _from_causes(outermost: BaseException) -> str | None:
    """HTTP libraries wrap the socket's error in several of their own."""
    for error in errors_behind(outermost):
        if isinstance(error, ssl.SSLError):
            return "tls_failed"
        if isinstance(error, socket.gaierror):
            return "dns_failed"
        if isinstance(error, OSError) and error.errno is not None:
            return "connection_refused" if error.errno == errno.ECONNREFUSED else None
    return None
