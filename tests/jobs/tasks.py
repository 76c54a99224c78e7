"""The tasks that test_celery.py gives to a real worker."""

import os
import signal
import time

import celery
import httpx

import hedgerow
import hedgerow_http
from hedgerow.celery import intercept_app

REDIS = os.environ["TASKS_REDIS"]
app = celery.Celery(broker=REDIS, backend=REDIS)
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_lost_wait=0.1)
intercept_app(app, keys=os.environ["TASKS_KEYS"] == "True")
policy = {"POST /write": hedgerow.Policy(safety="keyed", timeout=30)}
client = hedgerow_http.intercept_client(httpx.Client(headers={"user": "ann"}, verify=False), policy)


def write(origin, text):
    return client.post(f"{origin}/write", content=text).raise_for_status().text


@app.task(name="retried", bind=True, autoretry_for=[httpx.HTTPError], default_retry_delay=0)
def retried(task, origin, text):
    answer = write(origin, text)
    if task.request.retries < 2:
        raise task.retry()
    return answer


@app.task(name="replaced", bind=True, default_retry_delay=0)
def replaced(task, origin, ways):
    answer = write(origin, "next")
    if not task.request.retries:
        raise task.retry()
    if not ways:
        return answer
    rest, other = replaced.si(origin, ways[1:]), time_left.si()
    return task.replace({"task": rest, "chain": other | rest, "chord": celery.chord([other], rest)}[ways[0]])


@app.task(name="applies", bind=True, default_retry_delay=0)
def applies(task, origin):
    texts = ["jam", "tea", "tea"] if task.request.retries else ["tea", "tea", "jam"]
    answers = [retried.apply((origin, text)).get(disable_sync_subtasks=False) for text in texts]
    if not task.request.retries:
        raise task.retry()
    return answers


@app.task(name="killed")
def killed(origin, text, marker):
    answer = write(origin, text)
    if not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return answer


@app.task(name="slow", soft_time_limit=0.3)
def slow(log):
    @hedgerow.protect(on=Exception, safety="read")
    def work():
        with open(log, "a") as file:
            file.write("ran\n")
        time.sleep(20)

    work()


@app.task(name="time_left")
def time_left():
    return hedgerow.remaining()
