"""Loopback stand-ins for vendors' APIs, for the examples in docs/vendors.md."""

import contextlib
import dataclasses
import http.server
import json
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc

WORDS = ("Hello", " to", " you")


@dataclasses.dataclass
class Vendor:
    url: str = ""
    requests: int = 0


def _events() -> Iterator[dict]:
    usage = {"input_tokens": 1, "output_tokens": 3}
    yield {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    for word in WORDS:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_stop"}


@contextlib.contextmanager
def pretend_vendor(failures: Sequence[int | str] = (), gap: float = 0.0) -> Iterator[Vendor]:
    """A chat API. Its first requests get `failures`, each a status or "hang". Words stream `gap` s apart."""
    vendor = Vendor()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            streamed = json.loads(self.rfile.read(int(self.headers["content-length"]))).get("stream")
            status = failures[vendor.requests] if vendor.requests < len(failures) else 200
            vendor.requests += 1
            if status == "hang":
                self.rfile.read(1)  # until the caller leaves
                return
            self.send_response(status)
            self.send_header("content-type", "text/event-stream" if streamed else "application/json")
            self.end_headers()
            if not streamed:
                self.wfile.write(json.dumps({"choices": [{"message": {"content": "".join(WORDS)}}]}).encode())
            for event in _events() if streamed and status == 200 else ():
                time.sleep(gap if "delta" in event else 0)
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vendor.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield vendor
        finally:
            server.shutdown()


@contextlib.contextmanager
def pretend_language_service(failures: int = 0) -> Iterator[Vendor]:
    """Google's Natural Language API, whose first `failures` requests find it unavailable."""
    from google.cloud.language_v2 import AnalyzeSentimentResponse

    vendor = Vendor()

    def analyze(request, context):
        vendor.requests += 1
        if vendor.requests <= failures:
            context.abort(grpc.StatusCode.UNAVAILABLE, "try again")
        return AnalyzeSentimentResponse.serialize({"language_code": "en"})

    methods = {"AnalyzeSentiment": grpc.unary_unary_rpc_method_handler(analyze)}
    service = grpc.method_handlers_generic_handler("google.cloud.language.v2.LanguageService", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    vendor.url = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield vendor
    finally:
        server.stop(0)
