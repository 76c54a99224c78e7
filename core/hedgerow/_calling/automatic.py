"""What the clients that `instrument` intercepts share, and how their calls differ from other clients'."""

import math
from collections import ChainMap
from typing import Any

from opentelemetry import context

from hedgerow._base.errors import DeadlineExceeded
from hedgerow._calling.sender import Sender
from hedgerow._policy.patterns import PolicySource, PolicyTable
from hedgerow._runtime.scope import Scope, current_scope
from hedgerow._telemetry.providers import Telemetry

# OpenTelemetry has no public names for these keys. Its SDK sets the first while it exports, and its HTTP
# instrumentation makes no span under the second.
_EXPORTING = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "")
ALREADY_TRACED = getattr(context, "_SUPPRESS_HTTP_INSTRUMENTATION_KEY", "")

# They mark the requests of SDKs that retry: those that Stainless generates, such as openai and anthropic, and
# Stripe's, Google's, Azure's and AWS's.
_SDK_HEADERS = {
    "x-stainless-retry-count",
    "x-stripe-client-user-agent",
    "x-goog-api-client",
    "x-ms-client-request-id",
    "amz-sdk-invocation-id",
}
# They mark a request for credentials to the metadata service of Google, Azure or AWS.
_METADATA_HEADERS = {
    "metadata-flavor",
    "metadata",
    "x-aws-ec2-metadata-token",
    "x-aws-ec2-metadata-token-ttl-seconds",
}
_DEADLINE_ONLY = dict.fromkeys(("retry", "hedge", "attempt_timeout", "breaker", "rate_limit", "fallback"))
# Each retry of an SDK's is a new call to us, so they could not share a key.
_FOR_SDKS = _DEADLINE_ONLY | {"safety": None}
_UNTOUCHED = Scope(changes=ChainMap(_FOR_SDKS | {"timeout": math.inf}))
_DEFAULTS = PolicyTable(None)


class Instrumentation(Telemetry):
    """The state of `instrument` in this process, and the telemetry of its clients."""

    def __init__(self) -> None:
        super().__init__(None, None)
        self.source: PolicySource | None = None  # None while it is not in force
        self.covered: set[str] = set()  # the libraries whose constructors are replaced
        self.left: dict[str, str] = {}  # kinds of client, each with the reason

    def applies(self) -> bool:
        """Not to an export, whose span would be exported in its turn, without end."""
        return self.source is not None and not context.get_value(_EXPORTING)

    def active(self) -> bool:
        return super().active() and self.applies()

    def describe(self) -> str:
        if self.source is None:
            return "instrument() is not in force"
        rows = [
            ("patterns", ", ".join(f'"{pattern}"' for pattern in self.source.table.matches)),
            ("covers", ", ".join(sorted(self.covered)) or "no client library is imported yet"),
            *(("left alone", f"{kind}: {reason}") for kind, reason in list(self.left.items())),
        ]
        return "\n".join(["instrument() is in force", *(f"  {name:<17}{text}" for name, text in rows)])


instrumentation = Instrumentation()


def end_googles_retries(sender: Sender) -> None:
    """For a call that is late. Google's clients would retry their library's own timeout for minutes."""
    if "x-goog-api-client" in sender.request_headers():
        raise DeadlineExceeded("the deadline passed before the call could start")


class Automatic(PolicySource):
    """The policy of such a client. It follows the latest `instrument`."""

    def __init__(self, *, own_retries: bool) -> None:
        self._own_retries = own_retries
        self.for_sessions: Any = None  # the requests adapter's client, since `requests.get` makes a session

    @property
    def table(self) -> PolicyTable:  # type: ignore[override]
        source = instrumentation.source
        return _DEFAULTS if source is None else source.table

    def scope_for(self, sender: Sender) -> Scope:
        """The scope of a call, in place of the current one."""
        scope, headers = current_scope.get(), {name.lower() for name in sender.request_headers()}
        if not instrumentation.applies() or headers & _METADATA_HEADERS:
            return _UNTOUCHED
        if (is_sdk := headers & _SDK_HEADERS) or self._own_retries or sender.own_retries:
            changes = (scope.changes or ChainMap()).new_child(_FOR_SDKS if is_sdk else _DEADLINE_ONLY)
            return Scope(scope.limit, scope.hop, changes, scope.detached)
        return scope
