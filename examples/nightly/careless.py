"""The nightly job as it is often written. It works on a good night, and has every fault that the audit knows.

Do not copy it. Each comment names the rules that `hedgerow audit` reports there.
"""

import json
import os

import boto3
import openai
import requests
import sqlalchemy
from tenacity import retry, stop_after_attempt, wait_fixed

session = requests.Session()
llm = openai.OpenAI()
s3 = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
database = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.QueuePool, pool_timeout=None)


def persistent(attempts):
    return retry(stop=stop_after_attempt(attempts), wait=wait_fixed(0.4))  # broad-retry


@retry  # endless-retry
def fetch_page(page):
    # no-timeout, ignores-retry-after, silent-retry
    response = session.get(f"{os.environ['VENDOR_URL']}/orders", params={"page": page})
    response.raise_for_status()
    return response.json()


@persistent(3)  # retry-never-fires
def fetch_orders():
    page = 1
    while page is not None:
        answer = fetch_page(page)
        yield from answer["orders"]
        page = answer["next"]


@persistent(5)
def summarize(orders):
    messages = [{"role": "user", "content": f"Summarize these orders: {json.dumps(orders)}"}]
    answer = llm.chat.completions.create(model="small", messages=messages)  # nested-retries, over-deadline
    return answer.choices[0].message.content


@persistent(3)
def book(order):
    entry = {"order": order["id"], "cents": order["cents"]}
    response = session.post(f"{os.environ['LEDGER_URL']}/entries", json=entry, timeout=2)  # retried-write
    response.raise_for_status()


def main():
    orders = list(fetch_orders())
    s3.put_object(Bucket="reports", Key="nightly.txt", Body=summarize(orders).encode())
    for order in orders:
        book(order)
    with database.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE runs AS SELECT current_date AS day")  # no-statement-timeout
    print(f"Booked {len(orders)} orders.")


if __name__ == "__main__":
    main()
