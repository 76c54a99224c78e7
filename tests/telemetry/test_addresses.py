"""Which server a whole gRPC call is charged to."""

import socket

import grpc
import pytest

import hedgerow
import hedgerow_grpc
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub


@pytest.mark.parametrize("adapter", ["grpc-plain"])
@pytest.mark.parametrize("pods", [1, 2])
@pytest.mark.parametrize("target", [None, "stock"])
def test_a_call_over_dns_has_the_name_and_port(new_witness, meters, monkeypatch, pods, target):
    ports = {f"127.0.0.{number + 1}:50051": new_witness().address for number in range(pods)}
    found = [(0, 0, 0, "", (address.partition(":")[0], 50051)) for address in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: found)
    with hedgerow_grpc.intercept_channel(
        lambda address: grpc.insecure_channel(ports[address]),
        replicas=hedgerow.dns("stock.test", 50051),
        target=target,
        meter_provider=meters.provider,
    ) as channel:
        WitnessStub(channel).Read(Note(), timeout=10)
    assert meters.by("rpc.client.call.duration", "server.address", "server.port") == {
        ("stock.test", 50051): 1
    }
