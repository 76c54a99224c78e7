"""Repairs httpcore 1's async pool after a cancellation.

A request that is cancelled as it takes up a new connection, or as it closes its response, keeps its place
in the pool for ever. Deadlines and hedges cancel often enough to drain it. httpcore2 has no such fault.
"""

from typing import Any


async def reclaim(transport: Any, extensions: dict[str, Any]) -> None:
    """`extensions` are those of the cancelled request, whose response, if any, is closed."""
    while transport is not None and not hasattr(transport, "_pool"):  # wrappers name their inner one alike
        transport = vars(transport).get("_transport")
    pool = getattr(transport, "_pool", None)
    if pool is None or type(pool).__module__.partition(".")[0] != "httpcore":
        return
    pool._requests[:] = [entry for entry in pool._requests if entry.request.extensions is not extensions]
    owned = {entry.connection for entry in pool._requests}
    orphans = [
        each for each in pool._connections if not (each in owned or each.is_idle() or each.is_closed())
    ]
    for orphan in orphans:
        pool._connections.remove(orphan)
    await pool._close_connections(orphans + pool._assign_requests_to_connections())
