import hedgerow
from tests.support import adapters, eventually


async def connected(client):
    """A gRPC call avoids a replica that is still connecting, whichever would have been chosen."""
    if client.name in adapters.GRPC:
        await eventually(
            lambda: "not connected" not in hedgerow.explain(client.client, "witness.Witness/Read")
        )
