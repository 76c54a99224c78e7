"""The last service of the chain: a blocking gRPC server."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry import metrics, trace

import hedgerow_grpc
from examples.shop.metrics import serve_metrics
from examples.shop.tracing import tracer_provider
from protos import shop_pb2, shop_pb2_grpc

THREADS = 32


class Inventory(shop_pb2_grpc.InventoryServicer):
    def __init__(self):
        self._stock = Counter(spade=1000, shears=1000)
        self._lock = threading.Lock()

    def GetStock(self, item, context):
        return shop_pb2.Stock(count=self._stock[item.sku])

    def Locate(self, item, context):
        return shop_pb2.Warehouse(nearby=self._stock[item.sku] > 0)

    def Reserve(self, item, context):
        with self._lock:
            if self._stock[item.sku] == 0:
                return shop_pb2.Reservation(granted=False)
            self._stock[item.sku] -= 1
            return shop_pb2.Reservation(granted=True)


def create_server(inventory, key_store, interceptors=()):
    server = grpc.server(
        ThreadPoolExecutor(THREADS),
        interceptors=[
            hedgerow_grpc.ServerInterceptor(timeout=5.0),
            *interceptors,  # your own, such as authentication
            # Keys are kept apart by caller. With more than one, return the authenticated peer's name.
            hedgerow_grpc.IdempotencyInterceptor(store=key_store, caller=lambda context: "orders"),
        ],
    )
    shop_pb2_grpc.add_InventoryServicer_to_server(inventory, server)
    return server


def main():
    trace.set_tracer_provider(tracer_provider("inventory"))
    meters, _ = serve_metrics("inventory", int(os.environ.get("METRICS_PORT", "9466")))
    metrics.set_meter_provider(meters)
    server = create_server(Inventory(), "sqlite:///inventory-keys.db")
    server.add_insecure_port(os.environ.get("INVENTORY_ADDRESS", "127.0.0.1:50052"))
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
