"""A server whose handlers, on a thread pool, call a vendor at twice its quota."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx

import hedgerow_grpc
import hedgerow_http
from benchmarks.arena.contenders import FAILURES, HEDGEROW, NOTE, with_stamina
from benchmarks.arena.scenes import Goal, Scene
from protos.witness_pb2_grpc import WitnessServicer, WitnessStub, add_WitnessServicer_to_server

# Its callers wait long and never retry, so that only the handlers' own client limits the wait.
SCENE = Scene("handlers", "Handlers call at twice a quota", Goal(), calls=1200, rate=20, quota=10, allowed=30)
CONTENDERS = (HEDGEROW, "stamina")
MOST_WAITING, LEAST_QUOTA_USED = 3.0, 0.99  # seconds of arrivals, and a share


def _vendor(protocol, address, intercepted):
    if protocol == "grpc":
        channel = grpc.insecure_channel(address)
        read = WitnessStub(hedgerow_grpc.intercept_channel(channel) if intercepted else channel).Read
        return lambda: read(NOTE)
    client = httpx.Client(base_url=f"http://{address}", trust_env=False)
    client = hedgerow_http.intercept_client(client) if intercepted else client
    return lambda: client.get("/item").raise_for_status()


class Front(WitnessServicer):
    """A blocking gRPC server with more threads than it can need, which counts those that wait at once."""

    def __init__(self, scene, protocol, contender, vendor_address):
        ours = contender == HEDGEROW
        vendor = _vendor(protocol, vendor_address, ours)
        self._ask_vendor = vendor if ours else with_stamina(False, vendor)
        self._lock, self._waiting, self.most_waiting = threading.Lock(), 0, 0
        interceptors = [hedgerow_grpc.ServerInterceptor()] if ours else []
        self._server = grpc.server(ThreadPoolExecutor(scene.calls), interceptors=interceptors)
        add_WitnessServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self._read = WitnessStub(grpc.aio.insecure_channel(f"127.0.0.1:{port}")).Read
        self._allowed = scene.allowed

    async def call(self, credential):
        await self._read(NOTE, timeout=self._allowed)

    def Read(self, request, context):
        with self._lock:
            self._waiting += 1
            self.most_waiting = max(self.most_waiting, self._waiting)
        try:
            self._ask_vendor()
        except FAILURES:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the vendor refused")
        finally:
            with self._lock:
                self._waiting -= 1
        return request
