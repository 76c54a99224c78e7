"""A WSGI application that uses Hedgerow before gunicorn forks, and again in each worker.

gRPC channels cannot cross a fork, so each worker makes its own. HTTP clients may, with no open connection.
"""

import json
import os
import threading

import grpc
import httpx
import requests

import hedgerow_grpc
from hedgerow import Budget, Hedge, Policy, Retry
from hedgerow_http import intercept_client
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

HTTP, GRPC = os.environ["HTTP_WITNESS"], os.environ["GRPC_WITNESS"]
HEDGED = Policy(timeout=100, hedge=Hedge(delay=0.2))
ONE_RETRY = Policy(retry=Retry(initial_backoff=0.001), budget=Budget(ratio=0, reserve=1, window=600))

session = intercept_client(requests.Session(), HEDGED)
limited = intercept_client(requests.Session(), Policy(timeout=0.3))
frugal = intercept_client(requests.Session(), ONE_RETRY)
client = intercept_client(httpx.Client(verify=False, headers={"connection": "close"}), HEDGED)


def get(client):
    try:
        return client.get(HTTP, headers={"connection": "close"}).status_code
    except TimeoutError:
        return "deadline"


def read():
    with hedgerow_grpc.intercept_channel(grpc.insecure_channel(GRPC), HEDGED) as channel:
        return WitnessStub(channel).Read.future(Note()).code().name


ACTIONS = {
    "requests": lambda: get(session),
    "httpx": lambda: get(client),
    "limited": lambda: get(limited),
    "frugal": lambda: get(frugal),
    "grpc": read,
}

# The fork comes with the budget spent, and the timer thread alive and holding a timer.
print(json.dumps([ACTIONS[name]() for name in ("requests", "httpx", "frugal")]), flush=True)
unread = session.get(HTTP, stream=True)
assert "hedgerow-timers" in [thread.name for thread in threading.enumerate()]


def app(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps([os.getpid(), ACTIONS[environ["PATH_INFO"][1:]]()]).encode()]
