"""Loopback stand-ins for all that the nightly job calls, on one port.

    GET  /vendor/orders?page=N   {"orders": [...], "next": N or null}, or 429 with Retry-After
    POST /v1/chat/completions    an LLM, for the openai SDK
    PUT  /reports/KEY            an S3 bucket, for boto3
    POST /ledger/entries         writes {"order": ...}; a known Idempotency-Key gets its first answer again

`python -m examples.nightly.mocks COMMAND...` runs a command against them.
"""

import collections
import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time
from urllib.parse import parse_qs, urlsplit

SERVICES = {"vendor": "vendor", "v1": "llm", "reports": "s3", "ledger": "ledger"}
LONGEST_STALL = 600


class Mocks:
    """What the services hold and have seen.

    `stalls` lists requests that are carried out but never answered, such as `("ledger", 3)` for the third
    that the ledger gets. `stalled` is set when one arrives. The vendor allows `quota` requests a second.
    """

    def __init__(self, pages=3, page_size=2, quota=2, stalls=()):
        self.pages, self.page_size, self.quota, self.stalls = pages, page_size, quota, set(stalls)
        self.url = ""
        self.requests = []  # (method, path, headers, body), in order of arrival
        self.arrivals = collections.Counter()  # by service
        self.writes = collections.Counter()  # by order
        self.objects = {}
        self.stalled = threading.Event()
        self.lock = threading.Lock()
        self._answers = {}
        self._admitted = []

    @property
    def duplicates(self):
        return self.writes.total() - len(self.writes)

    @property
    def environment(self):
        """Points the job and its SDKs here, with credentials that are good for nothing else."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        return inherited | {
            "VENDOR_URL": f"{self.url}/vendor",
            "LEDGER_URL": f"{self.url}/ledger",
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "pretend-secret",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "pretend",
            "AWS_SECRET_ACCESS_KEY": "pretend-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def vendor(self, path, headers, body):
        now = time.monotonic()
        self._admitted = [instant for instant in self._admitted if instant > now - 1]
        if len(self._admitted) >= self.quota:
            return 429, {"retry-after": "1"}, {"error": "too many requests"}
        self._admitted.append(now)
        page = int(parse_qs(urlsplit(path).query).get("page", ["1"])[0])
        numbers = range((page - 1) * self.page_size + 1, page * self.page_size + 1)
        orders = [{"id": f"order-{number}", "cents": 250 * number} for number in numbers]
        return 200, {}, {"orders": orders, "next": page + 1 if page < self.pages else None}

    def llm(self, path, headers, body):
        message = {"role": "assistant", "content": "A quiet day."}
        return 200, {}, {"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}

    def s3(self, path, headers, body):
        self.objects[path] = body
        return 200, {"etag": '"1"'}, None

    def ledger(self, path, headers, body):
        key = headers.get("idempotency-key")
        if key in self._answers:
            return 201, {"idempotent-replayed": "true"}, self._answers[key]
        self.writes[json.loads(body)["order"]] += 1
        answer = {"entry": self.writes.total()}
        if key is not None:
            self._answers[key] = answer
        return 201, {}, answer


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        mocks = self.server.mocks
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if (service := SERVICES.get(self.path.split("/")[1])) is None:
            return self.send_error(404)
        headers = {name.lower(): value for name, value in self.headers.items()}
        with mocks.lock:
            mocks.requests.append((self.command, self.path, headers, body))
            mocks.arrivals[service] += 1
            stalls = (service, mocks.arrivals[service]) in mocks.stalls
            status, extra_headers, answer = getattr(mocks, service)(self.path, headers, body)
        if stalls:
            mocks.stalled.set()
            self.close_connection = True
            self.connection.settimeout(LONGEST_STALL)
            self.rfile.read(1)  # until the caller leaves
            return
        content = b"" if answer is None else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        for name, value in extra_headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = answer

    def handle(self):
        with contextlib.suppress(ConnectionError, TimeoutError):  # the job may be killed at any moment
            super().handle()

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(**settings):
    """Serve `Mocks(**settings)` for the length of the block."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.mocks = mocks = Mocks(**settings)
        mocks.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mocks
        finally:
            server.shutdown()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m examples.nightly.mocks COMMAND...")
    with serving() as mocks:
        sys.exit(subprocess.call(sys.argv[1:], env=mocks.environment))
