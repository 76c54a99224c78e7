"""The nightly job with Hedgerow. It can be killed at any point and run again, and it never hangs.

python -m examples.nightly.mocks python -m examples.nightly.careful [DAY]
"""

import datetime
import json
import os
import sys

import boto3
import httpx2
import openai
import requests

import hedgerow
import hedgerow.botocore
import hedgerow_http
from hedgerow import Policy

POLICY = {
    # A job has time, so it keeps trying. The job's timeout is what ends that.
    "GET /vendor/orders": Policy(attempt_timeout=1, retry=hedgerow.Retry(attempts=None)),
    # Asking twice costs tokens but does no harm.
    "POST /v1/chat/completions": Policy(safety="idempotent", timeout=60),
    # The ledger honours idempotency keys, and the job's ID makes them the same in each run.
    "POST /ledger/entries": Policy(safety="keyed", timeout=30, attempt_timeout=5),
}

session = hedgerow_http.intercept_client(requests.Session(), POLICY)
llm = openai.OpenAI(http_client=hedgerow_http.intercept_client(httpx2.Client(), POLICY), max_retries=0)
s3 = hedgerow.botocore.intercept_client(
    boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"]), Policy(timeout=60)
)


def fetch_orders():
    page = 1
    while page is not None:
        response = session.get(f"{os.environ['VENDOR_URL']}/orders", params={"page": page})
        response.raise_for_status()
        answer = response.json()
        yield from answer["orders"]
        page = answer["next"]


def summarize(orders):
    messages = [{"role": "user", "content": f"Summarize these orders: {json.dumps(orders)}"}]
    return llm.chat.completions.create(model="small", messages=messages).choices[0].message.content


def book(order):
    # Nothing here may differ between runs, as a time stamp or the summary would: the key comes from the body.
    entry = {"order": order["id"], "cents": order["cents"]}
    session.post(f"{os.environ['LEDGER_URL']}/entries", json=entry).raise_for_status()


def main(day):
    with hedgerow.job("nightly", id=day, timeout=540):
        orders = list(fetch_orders())
        s3.put_object(Bucket="reports", Key="nightly.txt", Body=summarize(orders).encode())
        for order in orders:
            hedgerow.check()  # if time is up, stop between two writes
            book(order)
    print(f"Booked {len(orders)} orders.")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else datetime.date.today().isoformat())
