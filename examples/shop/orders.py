"""The middle of the chain: a grpc.aio server that calls the inventory.

No handler passes on a timeout or catches an error. Its calls inherit the caller's deadline, and a call that
gives up becomes the right status, with "wait" or "stop" for the caller.
"""

import asyncio
import os
import uuid

import grpc
from opentelemetry import metrics, trace

import hedgerow
import hedgerow_grpc
from examples.shop.metrics import serve_metrics
from examples.shop.tracing import tracer_provider
from protos import shop_pb2, shop_pb2_grpc

INVENTORY_POLICY = {
    "*": hedgerow.Policy(),
    # Without a delay, Hedgerow learns one from the method's latency.
    "shop.Inventory/Locate": hedgerow.Policy(hedge=hedgerow.Hedge(delay=0.05)),
    # The inventory honours idempotency keys, so this write is safe to retry.
    "shop.Inventory/Reserve": hedgerow.Policy(safety="keyed"),
}

# By default grpcio waits up to 2 minutes before it tries a lost replica again.
RECONNECT_SOON = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 1000)]


class Orders(shop_pb2_grpc.OrdersServicer):
    def __init__(self, inventory):
        self._inventory = inventory

    async def GetProduct(self, item, context):
        stock = await self._inventory.GetStock(item)
        return shop_pb2.Product(sku=item.sku, in_stock=stock.count)

    async def EstimateDelivery(self, item, context):
        warehouse = await self._inventory.Locate(item)
        return shop_pb2.Delivery(days=1 if warehouse.nearby else 14)

    async def PlaceOrder(self, item, context):
        reservation = await self._inventory.Reserve(item)
        return shop_pb2.Order(id=str(uuid.uuid4()) if reservation.granted else "")


def create_server(inventory_addresses, interceptors=()):
    # One channel for each replica, so that Hedgerow can avoid one that is slow or dead.
    replicas = [grpc.aio.insecure_channel(address, RECONNECT_SOON) for address in inventory_addresses]
    channel = hedgerow_grpc.aio.intercept_channel(replicas, INVENTORY_POLICY, target="inventory")
    server = grpc.aio.server(interceptors=[hedgerow_grpc.aio.ServerInterceptor(timeout=5.0), *interceptors])
    shop_pb2_grpc.add_OrdersServicer_to_server(Orders(shop_pb2_grpc.InventoryStub(channel)), server)
    return server


async def main():
    trace.set_tracer_provider(tracer_provider("orders"))
    meters, _ = serve_metrics("orders", int(os.environ.get("METRICS_PORT", "9465")))
    metrics.set_meter_provider(meters)
    server = create_server(os.environ.get("INVENTORY_ADDRESS", "127.0.0.1:50052").split(","))
    server.add_insecure_port(os.environ.get("ORDERS_ADDRESS", "127.0.0.1:50051"))
    await server.start()
    try:
        await server.wait_for_termination()
    finally:
        await server.stop(grace=1)


if __name__ == "__main__":
    asyncio.run(main())
