import functools

import boto3
from botocore.config import Config

_session = functools.cache(boto3.Session)  # it keeps the service models, which are slow to load


def client(address, service="s3", **config):
    return _session().client(
        service,
        endpoint_url=address,
        region_name="us-east-1",
        aws_access_key_id="test",
        aws_secret_access_key="secret",
        config=Config(**config),
    )
