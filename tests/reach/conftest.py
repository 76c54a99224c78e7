import contextlib
import os

import pytest

import hedgerow
from tests.support.witness import GrpcWitness, HttpWitness


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No SDK may find this machine's settings or look for a metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "OTEL_", "HEDGEROW_POLICY"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    yield
    hedgerow.uninstrument()


@pytest.fixture
def http():
    with contextlib.closing(HttpWitness()) as witness:
        yield witness


@pytest.fixture
def rpc():
    with contextlib.closing(GrpcWitness()) as witness:
        yield witness
