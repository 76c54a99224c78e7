"""A program that has never heard of Hedgerow. It reads through each library, and prints how that ended."""

import asyncio
import json
import os

import aiohttp
import boto3
import grpc
import httpx
import requests

from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

HTTP, GRPC = os.environ["HTTP_WITNESS"], os.environ["GRPC_WITNESS"]


async def with_aiohttp():
    async with aiohttp.request("GET", f"{HTTP}/aiohttp") as response:
        return response.status


def with_grpc():
    with grpc.insecure_channel(GRPC) as channel:
        return int(WitnessStub(channel).Read(Note(text="200")).text)


def with_boto3():
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "secret"}
    client = boto3.client("s3", endpoint_url=HTTP, region_name="us-east-1", **keys)
    return client.get_object(Bucket="bucket", Key="boto3")["ResponseMetadata"]["HTTPStatusCode"]


def read_all():
    return [
        requests.get(f"{HTTP}/requests").status_code,
        httpx.get(f"{HTTP}/httpx").status_code,
        asyncio.run(with_aiohttp()),
        with_boto3(),
        with_grpc(),
    ]


def app(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps([os.getpid(), read_all()]).encode()]


if __name__ == "__main__":
    print(read_all())
