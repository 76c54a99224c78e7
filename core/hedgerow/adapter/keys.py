"""What an adapter needs to honour idempotency keys on a server. Provisional.

Make one `KeyedService` for the server, and a `KeyedRequest` for each request in which `idempotency_keys`
finds a key. That gives a stored `Answer` to replay, a `Problem` to answer with, or leave to run the handler.
Wrap other requests in `releasing(None)` if a keyed handler may make them in process.
"""

from hedgerow._serving.idempotency.answers import Answer, Problem
from hedgerow._serving.idempotency.identity import Identity
from hedgerow._serving.idempotency.keyed import KeyedRequest, idempotency_keys
from hedgerow._serving.idempotency.release import releasing
from hedgerow._serving.idempotency.service import KeyedService

__all__ = ["Answer", "Identity", "KeyedRequest", "KeyedService", "Problem", "idempotency_keys", "releasing"]
