"""Loopback servers, without Hedgerow, that follow a script and record what arrives."""

import collections
import contextlib
import dataclasses
import http.server
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from protos import witness_pb2_grpc
from protos.witness_pb2 import Note

# Each kind of answer, as an HTTP status and as a gRPC code.
ANSWERS = {
    "ok": (200, "OK"),
    "not_found": (404, "NOT_FOUND"),
    "conflict": (409, "ABORTED"),
    "rate_limited": (429, "RESOURCE_EXHAUSTED"),
    "internal": (500, "INTERNAL"),
    "unavailable": (503, "UNAVAILABLE"),
    "deadline": (504, "DEADLINE_EXCEEDED"),
}


@dataclasses.dataclass
class Step:
    """What to do with one arrival."""

    answer: str | int = "ok"
    delay: float = 0
    wait: float | None = None
    stop: bool = False
    unprocessed: bool = False
    headers: tuple = ()  # trailers, on gRPC
    initial: tuple | None = None  # gRPC initial metadata
    messages: int | None = None  # how many to stream before the answer; on HTTP, bytes of the body
    gap: float = 0  # before each message
    reads: int | None = None  # how many of a request stream's messages to read
    raw: bytes | None = None  # HTTP: send these bytes, `gap` apart, and close


OK = Step()
DOWN = Step("unavailable")
HANG = Step(delay=30)


@dataclasses.dataclass
class Arrival:
    method: str
    pairs: list
    at: float = dataclasses.field(default_factory=time.monotonic)
    body: list = dataclasses.field(default_factory=list)
    whole: bool = False  # the request stream was closed by its sender
    cancelled: bool = False
    native_timeout: float | None = None

    @property
    def headers(self):
        return dict(self.pairs)

    @property
    def timeout(self):
        return int(self.headers["x-request-timeout-ms"]) / 1000


class Witness:
    in_order = False  # a repeat waits for the first arrival

    def __init__(self):
        self.arrivals = []
        self._lock = threading.Lock()
        self._closing = False
        self.script()

    def script(self, *steps, then=OK):
        """`then` is for every later arrival: a step, or a function that gives one."""
        self._steps, self._then = collections.deque(steps), then

    @property
    def count(self):
        return len(self.arrivals)

    def _arrive(self, arrival):
        # On a stalled machine a hedge can overtake its first attempt, and would take that one's step.
        if self.in_order and self._steps and "x-previous-attempts" in arrival.headers:
            until = time.monotonic() + 2
            while not self.arrivals and time.monotonic() < until:
                time.sleep(0.002)
        with self._lock:
            self.arrivals.append(arrival)
            step = self._steps.popleft() if self._steps else self._then
            return step() if callable(step) else step

    def _pause(self, seconds, arrival, caller_left):
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._closing:
            if caller_left():
                arrival.cancelled = True
                return False
            time.sleep(0.002)
        return not self._closing


class GrpcWitness(Witness):
    protocol = "grpc"

    def __init__(self, credentials=None, port=0):
        super().__init__()
        self._pool = ThreadPoolExecutor(64)
        self._server = grpc.server(self._pool)
        witness_pb2_grpc.add_WitnessServicer_to_server(self, self._server)
        if credentials:
            self.port = self._server.add_secure_port(f"127.0.0.1:{port}", credentials)
        else:
            self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self.address = f"127.0.0.1:{self.port}"
        self._server.start()

    def close(self):
        self._closing = True
        self._server.stop(0).wait()
        self._pool.shutdown()

    def _serve(self, method, requests, context, echo=False):
        arrival = Arrival(
            method, list(context.invocation_metadata()), native_timeout=context.time_remaining()
        )
        step = self._arrive(arrival)

        def pause(seconds):
            return self._pause(seconds, arrival, lambda: not context.is_active())

        if step.initial is not None:
            context.send_initial_metadata(step.initial)
        with contextlib.suppress(grpc.RpcError):
            while len(arrival.body) != step.reads:
                if (note := next(requests, None)) is None:
                    arrival.whole = context.is_active()
                    break
                arrival.body.append(note.text)
                if echo and step == dataclasses.replace(OK, initial=step.initial):
                    yield note
        if not pause(step.delay):
            return
        for number in range(step.messages if step.messages is not None else step.answer == "ok" and not echo):
            if not pause(step.gap):
                return
            try:
                yield Note(text=str(number + 1) if step.messages else "+".join(arrival.body))
            except GeneratorExit:
                arrival.cancelled = True
                raise
        trailers = list(step.headers)
        if step.stop or step.wait is not None:
            trailers.append(("grpc-retry-pushback-ms", "-1" if step.stop else str(int(step.wait * 1000))))
        if step.unprocessed:
            trailers.append(("x-request-unprocessed", "true"))
        context.set_trailing_metadata(trailers)
        if step.answer != "ok":
            context.abort(grpc.StatusCode[ANSWERS.get(step.answer, (0, step.answer))[1]], "scripted")

    def _answer(self, method, requests, context):
        return [Note(), *self._serve(method, requests, context)][-1]

    def Read(self, request, context):
        return self._answer("Read", iter([request]), context)

    def Put(self, request, context):
        return self._answer("Put", iter([request]), context)

    def Write(self, request, context):
        return self._answer("Write", iter([request]), context)

    def Download(self, request, context):
        return self._serve("Download", iter([request]), context)

    def Upload(self, requests, context):
        return self._answer("Upload", requests, context)

    def Append(self, requests, context):
        return self._answer("Append", requests, context)

    def Chat(self, requests, context):
        return self._serve("Chat", requests, context, echo=True)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _caller_left(self):
        try:
            readable = select.select([self.connection], [], [], 0)[0]
            return bool(readable) and not socket.socket.recv(self.connection, 1, socket.MSG_PEEK)
        except OSError:
            return True

    def _read_body(self):
        if "content-length" in self.headers or "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _serve(self):
        witness = self.server.witness
        pairs = [(name.lower(), value) for name, value in self.headers.items()]
        arrival = Arrival(f"{self.command} {self.path}", pairs)
        step = witness._arrive(arrival)
        body = b"" if step.reads == 0 else self._read_body()
        arrival.body.append(body.decode("latin-1"))

        def trickle(data):
            for index in range(len(data)):
                if not witness._pause(step.gap, arrival, self._caller_left):
                    self.close_connection = True
                    return
                try:
                    self.wfile.write(data[index : index + 1])
                except ConnectionError:  # it left since the last look
                    arrival.cancelled = True
                    raise

        if not witness._pause(step.delay, arrival, self._caller_left) or step.raw is not None:
            trickle(step.raw or b"")
            self.close_connection = True
            return
        self.send_response(ANSWERS.get(step.answer, (step.answer,))[0])
        headers = list(step.headers)
        if step.wait is not None:
            headers.append(("retry-after-ms", int(step.wait * 1000)))
        if step.stop:
            headers.append(("x-should-retry", "false"))
        if step.unprocessed:
            headers.append(("x-request-unprocessed", "true"))
        for name, value in [*headers, ("content-length", step.messages or len(body))]:
            self.send_header(name, str(value))
        self.end_headers()
        trickle(b"x" * step.messages) if step.messages else self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_PURGE = _serve


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Callers hang up on purpose."""


class HttpWitness(Witness):
    protocol = "http"

    def __init__(self, tls=None):
        super().__init__()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.witness = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.005], daemon=True).start()

    def close(self):
        self._closing = True
        self._server.shutdown()
        self._server.server_close()
