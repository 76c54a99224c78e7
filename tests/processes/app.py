"""A Flask application that makes clients as it is imported, which may be before a fork or gevent's patch."""

import os
import sys
import threading
from pathlib import Path

import flask
import httpx
import requests

import hedgerow
from hedgerow import Hedge, Policy, Retry
from hedgerow._runtime import watch
from hedgerow._targets import discovery
from hedgerow_http import WSGIMiddleware, intercept_client

watch.INTERVAL = discovery.REFRESH = 0.2
BELOW, FOLDER = os.environ["BELOW"], Path(os.environ["FOLDER"])
POLICIES = {
    "* /hedged": Policy(hedge=Hedge(delay=0.2)),
    "* /limited": Policy(timeout=0.3),
    "*": Policy(retry=Retry(initial_backoff=0.001)),
}

clients = {
    "requests": intercept_client(requests.Session(), POLICIES),
}
stock = intercept_client(
    requests.Session(),
    hedgerow.load(FOLDER / "policy.toml", watch=True),
    replicas=lambda: (FOLDER / "replicas").read_text().split(),
    target="http://stock.localhost",
)
loaded = {"pid": os.getpid(), "threads": threading.active_count()}

application = flask.Flask(__name__)
application.wsgi_app = WSGIMiddleware(application.wsgi_app, timeout=60)


@application.get("/process")
def process():
    green = "gevent" in sys.modules and sys.modules["gevent.monkey"].is_module_patched("threading")
    return {"forked": os.getpid() != loaded["pid"], "green": green, "threads_at_load": loaded["threads"]}


@application.get("/stock")
def ask_stock():
    return str(stock.get("http://stock.localhost/").status_code)


@application.route("/<library>/<path>", methods=["GET", "POST"])
def relay(library, path):
    if library not in clients:  # even a plain httpx client deadlocks if it is made before gevent's patch
        clients[library] = intercept_client(httpx.Client(verify=False, timeout=None), POLICIES)
    before = hedgerow.remaining()
    clients[library].request(flask.request.method, f"{BELOW}/{path}").raise_for_status()
    return {"before": before, "after": hedgerow.remaining()}


if __name__ == "__main__":
    from gevent import monkey

    monkey.patch_all()
    import socket

    from gevent.pywsgi import WSGIServer

    WSGIServer(socket.socket(fileno=int(sys.argv[1])), application).serve_forever()
