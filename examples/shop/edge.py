"""The front of the chain: a Starlette application that calls the orders service.

A call that gives up needs no `except`: the middleware answers 503 or 504, with any `Retry-After`.
"""

import contextlib
import os

import grpc
import uvicorn
from opentelemetry import metrics, trace
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route

import hedgerow_grpc
import hedgerow_http
from examples.shop.metrics import serve_metrics
from examples.shop.tracing import tracer_provider
from protos import shop_pb2, shop_pb2_grpc


async def product(request):
    found = await request.state.orders.GetProduct(shop_pb2.Item(sku=request.path_params["sku"]))
    return JSONResponse({"sku": found.sku, "in_stock": found.in_stock})


async def delivery(request):
    estimate = await request.state.orders.EstimateDelivery(shop_pb2.Item(sku=request.path_params["sku"]))
    return JSONResponse({"days": estimate.days})


async def checkout(request):
    # Nothing declares PlaceOrder safe to repeat, so it is not sent again once it may have run.
    order = await request.state.orders.PlaceOrder(shop_pb2.Item(sku=request.path_params["sku"]))
    if not order.id:
        return JSONResponse({"error": "sold out"}, 409)
    return JSONResponse({"order": order.id}, 201)


ROUTES = [
    Route("/products/{sku}", product),
    Route("/delivery/{sku}", delivery),
    Route("/checkout/{sku}", checkout, methods=["POST"]),
]


def create_app(orders_address, key_store, middleware=()):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        channel = grpc.aio.insecure_channel(orders_address)
        async with hedgerow_grpc.aio.intercept_channel(channel, target="orders") as channel:
            yield {"orders": shop_pb2_grpc.OrdersStub(channel)}

    return Starlette(
        routes=ROUTES,
        lifespan=lifespan,
        middleware=[
            Middleware(hedgerow_http.HedgerowMiddleware, timeout=5.0),
            *middleware,  # your own, such as authentication
            # This shop has no accounts. Return the signed-in user's id, so that none gets another's answer.
            Middleware(hedgerow_http.IdempotencyMiddleware, store=key_store, caller=lambda scope: "guest"),
        ],
    )


def main():
    trace.set_tracer_provider(tracer_provider("edge"))
    meters, _ = serve_metrics("edge", int(os.environ.get("METRICS_PORT", "9464")))
    metrics.set_meter_provider(meters)
    app = create_app(os.environ.get("ORDERS_ADDRESS", "127.0.0.1:50051"), "sqlite:///edge-keys.db")
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("EDGE_PORT", "8000")))


if __name__ == "__main__":
    main()
