"""A loopback server that shows what a client does with its connections, and a load that tries a pool."""

import asyncio
import collections
import contextlib
import random
import threading
import time

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.settings

import hedgerow
from hedgerow import Hedge, Policy
from tests.support import adapters


class PoolServer:
    """Speaks HTTP/1.1 and cleartext HTTP/2, on a thread of its own. An answer echoes the header `x-text`.

    /hang never answers, /after/MS waits, and /meet/N answers once N such requests are there at once.
    """

    def __init__(self, streams=100, tls=None):
        self.streams, self._tls = streams, tls
        self.connections = self.resets = self.protocol_errors = 0
        self.paths = collections.Counter()
        self._broken = (0, None)
        self._meeting = []
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)], daemon=True)
        self._thread.start()
        started.wait()

    def break_connections(self, how):
        """Those that exist now drop what they get ("silent"), or close when they next get anything."""
        self._broken = (self.connections, how)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stop, self._tasks = asyncio.get_running_loop(), asyncio.Event(), set()
        server = await asyncio.start_server(self._talk, "127.0.0.1", 0, backlog=1024, ssl=self._tls)
        self.address = f"{'https' if self._tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        started.set()
        await self._stop.wait()
        server.close()

    async def _talk(self, reader, writer):
        self.connections += 1
        number, receive = self.connections, None
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if number <= self._broken[0]:
                    if self._broken[1] == "silent":
                        continue
                    return
                receive = receive or (self._http2 if data.startswith(b"PRI") else self._http1)(writer)
                receive(data)

    def _route(self, path, answer):
        self.paths[path] += 1
        _, kind, number, *_ = f"{path}/".split("/")
        if kind == "meet":
            self._meeting.append(answer)
            if len(self._meeting) == int(number):
                while self._meeting:
                    self._meeting.pop()()
        elif kind != "hang":
            self._loop.call_later(int(number or 0) / 1000, answer)

    def _http1(self, writer):
        def receive(data):
            start, *lines = data.decode().split("\r\n")
            text = dict(line.lower().partition(": ")[::2] for line in lines).get("x-text", "")
            response = f"HTTP/1.1 200 OK\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
            self._route(start.split()[1], lambda: writer.is_closing() or writer.write(response))

        return receive

    def _http2(self, writer):
        state = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        limit = {h2.settings.SettingCodes.MAX_CONCURRENT_STREAMS: self.streams}
        state.local_settings = h2.settings.Settings(client=False, initial_values=limit)
        state.initiate_connection()

        def answer(stream, text):
            with contextlib.suppress(h2.exceptions.ProtocolError):  # it has been reset
                state.send_headers(stream, [(":status", "200")])
                state.send_data(stream, text, end_stream=True)
            if not writer.is_closing():
                writer.write(state.data_to_send())

        def receive(data):
            try:
                events = state.receive_data(data)
            except h2.exceptions.ProtocolError:
                self.protocol_errors += 1
                raise OSError from None
            for event in events:
                self.resets += isinstance(event, h2.events.StreamReset)
                if isinstance(event, h2.events.RequestReceived):
                    headers, stream = dict(event.headers), event.stream_id
                    text = headers.get(b"x-text", b"")
                    self._route(headers[b":path"].decode(), lambda both=(stream, text): answer(*both))
            writer.write(state.data_to_send())

        return receive


def pooled(name, size, http2):
    return adapters.pooled_http_client(name, size, **({"http1": False, "http2": True} if http2 else {}))


async def churn(name, size, seconds, http2=False):
    """Three times more callers than connections, or streams, time out, hedge and cancel. Count what came.

    Then `whole pool` counts the calls that the server held at once. It needs 3 x `size` default threads.
    """
    results, draw = collections.Counter(), random.Random(0)
    policy = Policy(timeout=5, hedge=Hedge(delay=0.01), budget=None)
    with PoolServer(streams=size) as server:
        client = adapters.HttpAdapter(name, [server.address], policy, client=pooled(name, size, http2))

        async def call(text):
            path = draw.choice(["/hang", *["/after/0", "/after/5", "/after/30"] * 2])
            with hedgerow.deadline(0.4 * draw.random()):
                task = asyncio.create_task(client.read(path=path, headers={"x-text": text}))
            if name in adapters.ASYNC and draw.random() < 0.3:
                await asyncio.wait([task], timeout=0.05 * draw.random() ** 3)
                task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                return "cancelled"
            if (reply := task.result()).error is not None:
                return (
                    "timed out" if isinstance(reply.error, hedgerow.DeadlineExceeded) else repr(reply.error)
                )
            return "answered" if reply.text == text else "wrong"

        async def caller(number, until):
            for turn in range(100_000):
                if time.monotonic() < until:
                    results[await call(f"{number}-{turn}")] += 1

        try:
            await asyncio.gather(*(caller(number, time.monotonic() + seconds) for number in range(3 * size)))
            meeting = await asyncio.gather(*(client.write(path=f"/meet/{size}") for _ in range(size)))
        finally:
            await client.close()
    results["whole pool"] = sum(reply.answer == "ok" for reply in meeting)
    results["protocol errors"] = server.protocol_errors
    return results
