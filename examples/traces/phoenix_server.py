"""Serves Phoenix on loopback until standard input closes. It runs in Phoenix's own venv."""

import os
import signal
import sys
import tempfile
import threading

SETTINGS = {
    "PHOENIX_HOST": "127.0.0.1",
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ENABLE_MCP_SERVER": "false",
    "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
}


def _end_with_parent():
    while os.read(0, 1):  # sys.stdin would hold a lock that Python needs to exit
        pass
    os.kill(os.getpid(), signal.SIGINT)


async def _stay_off(server):
    """Phoenix's OTLP/gRPC listener binds every address, whatever PHOENIX_HOST says."""


def serve(port):
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="hedgerow-phoenix-") as folder:
        os.environ.update(SETTINGS, PHOENIX_PORT=port, PHOENIX_WORKING_DIR=folder)
        from phoenix.server import grpc_server, main

        grpc_server.GrpcServer.__aenter__ = _stay_off
        sys.argv = ["phoenix", "serve"]
        main.main()


if __name__ == "__main__":
    serve(sys.argv[1])
