"""Starts Phoenix on loopback, sends it a retried and a hedged trace of the shop, and serves until Ctrl-C."""

import argparse
import asyncio
import contextlib
import os
import shutil
import socket
import tempfile

import httpx

from examples.rig import processes
from examples.rig.chain import running_chain
from examples.rig.faults import Faults

PATIENCE = 120
REQUESTS = {
    "Retried": ("GET /products/spade", Faults("fail fail ok")),
    "Hedged": ("GET /delivery/spade", Faults("stall ok", seconds=1.0)),
}


class Phoenix:
    def __init__(self, python, log):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._log = log
        command = [python, "-m", "examples.traces.phoenix_server", str(port)]
        self.process = processes.start(command, stdout=log, stderr=log)

    def check_alive(self):
        if self.process.poll() is not None:
            raise self._failure("ended")

    async def wait_for(self, path, accept=lambda response: True, **query):
        async with httpx.AsyncClient(base_url=self.url, trust_env=False) as client:
            for _ in range(PATIENCE * 4):
                self.check_alive()
                with contextlib.suppress(httpx.HTTPError):
                    if accept((await client.get(path, params=query)).raise_for_status()):
                        return
                await asyncio.sleep(0.25)
        raise self._failure(f"did not give the expected answer at {path}")

    async def wait_for_trace(self, spans):
        sent = {f"{span.id:016x}" for span in spans}

        def complete(response):
            return {span["context"]["span_id"] for span in response.json()["data"]} == sent

        await self.wait_for("/v1/projects/default/spans", complete, trace_id=spans[0].trace)

    def _failure(self, what):
        self._log.seek(0)
        return ChildProcessError(f"Phoenix {what}. The end of its log:\n{self._log.read()[-2000:]}")


async def show_traces(phoenix):
    print("Starting Phoenix. This can take half a minute.", flush=True)
    await phoenix.wait_for("/healthz")
    print("Running the shop.", flush=True)
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = phoenix.url
    traces = {}
    async with running_chain() as chain:  # its processes export their last spans as they end
        for name, (request, faults) in REQUESTS.items():
            await chain.run([request], inventory=faults)
            traces[name] = chain.spans()
    for name, spans in traces.items():
        await phoenix.wait_for_trace(spans)
        print(f"\n{name} (Phoenix has all {len(spans)} spans):")
        print(f"{phoenix.url}/redirects/traces/{spans[0].trace}")
    print("\nDrag the tree of spans wider to see its time bars. Ctrl-C stops Phoenix.", flush=True)


async def main(python):
    # Settings meant for another backend must not redirect these spans, or this Phoenix's database.
    for name in [name for name in os.environ if name.startswith(("OTEL_", "PHOENIX_"))]:
        del os.environ[name]
    with tempfile.TemporaryFile("a+") as log:
        phoenix = Phoenix(python, log)
        try:
            await show_traces(phoenix)
            while True:
                await asyncio.sleep(1)
                phoenix.check_alive()
        finally:
            processes.stop(phoenix.process, seconds=20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m examples.traces", description=__doc__)
    parser.add_argument("--phoenix-python", required=True, help="the Python of a venv with arize-phoenix")
    given = parser.parse_args().phoenix_python
    if not (found := shutil.which(given)):
        parser.error(f"{given} is not a program; `make traces` makes the venv")
    processes.run(main(os.path.abspath(found)))
