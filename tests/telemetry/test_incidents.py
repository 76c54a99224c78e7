"""Incidents on the shop under a real Prometheus, with the shipped alerts, dashboard and queries."""

import asyncio
import contextlib
import itertools
import json
import math
import re
import subprocess
import time

import httpx
import pytest

from examples.rig.chain import HEDGEROW, running_chain
from examples.rig.faults import Faults
from examples.rig.processes import ROOT
from tests.support import free_port, needs, program, wait_for_port

RULES = ROOT / "monitoring" / "alerts.yml"
DASHBOARD = json.loads((ROOT / "monitoring" / "dashboard.json").read_text())
# The queries under each heading of the page.
QUERIES = {
    section.partition("\n")[0]: re.findall(r"```promql\n(.*?)```", section, re.DOTALL)
    for section in (ROOT / "docs" / "on-call.md").read_text().split("\n## ")
}
WINDOW = 3
READ, HEDGED_READ = "GET /products/spade", "GET /delivery/spade"


def scaled(text):
    return re.sub(r"\[(5m|1h|\$__rate_interval)]", f"[{WINDOW}s]", text).replace("for: 2m", "for: 1s")


class Prometheus:
    def __init__(self, client):
        self._client = client
        self.started = time.time()

    async def ask(self, path, **parameters):
        answer = (await self._client.get(f"/api/v1/{path}", params=parameters)).json()
        assert answer["status"] == "success", answer
        return answer["data"]

    async def now(self, query):
        return [each["metric"] for each in (await self.ask("query", query=scaled(query)))["result"]]

    async def ever(self, query):
        """The label sets that have had a number for a value."""
        period = {"start": self.started, "end": time.time(), "step": 0.5}
        found = (await self.ask("query_range", query=scaled(query), **period))["result"]
        return [each["metric"] for each in found if any(math.isfinite(float(v)) for _, v in each["values"])]

    async def until(self, query, seconds=30):
        give_up = time.monotonic() + seconds
        while not (found := await self.now(query)):
            assert time.monotonic() < give_up, f"never any {query}; alerts: {await self.now('ALERTS')}"
            await asyncio.sleep(0.2)
        return found


@contextlib.asynccontextmanager
async def scraping(addresses, folder):
    jobs = [
        {"job_name": job, "static_configs": [{"targets": [address]}]} for job, address in addresses.items()
    ]
    # A scrape that times out would break the rates, and its limit cannot be over its interval.
    timing = {"scrape_interval": "750ms", "scrape_timeout": "750ms", "evaluation_interval": "250ms"}
    (folder / "rules.yml").write_text(scaled(RULES.read_text()))
    (folder / "prometheus.yml").write_text(
        json.dumps({"global": timing, "rule_files": ["rules.yml"], "scrape_configs": jobs})
    )
    port = free_port()
    command = [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_for_port(port)
            async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                async with asyncio.timeout(30):
                    while (await client.get("/-/ready")).is_error:
                        await asyncio.sleep(0.1)
                prometheus = Prometheus(client)
                await prometheus.until(f"sum(up) == {len(jobs)}")
                yield prometheus
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def shopping(chain, *requests, **conditions):
    over = False
    load = itertools.takewhile(lambda _: not over, itertools.islice(itertools.cycle(requests), 2000))
    run = asyncio.create_task(chain.run(load, **{"at_once": 2, "pause": 0.1, **conditions}))
    try:
        yield
    finally:
        over = True
        await run


def test_the_shipped_rules_are_valid():
    checked = subprocess.run([program("promtool"), "check", "rules", RULES], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    assert alerts and all(QUERIES[alert] for alert in alerts)


@pytest.mark.timeout(240)
@needs("opentelemetry-exporter-prometheus", "0.52b1", "series get one another's label names")
async def test_each_incident_fires_its_alert_and_a_query_names_the_culprit(tmp_path, monkeypatch):
    """One test, since the dashboard needs the data of them all."""
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT", raising=False)
    program("prometheus")
    async with running_chain() as chain, scraping(chain.start_metrics(), tmp_path) as prometheus:
        replicas = chain.addresses[HEDGEROW]["inventory"]
        from_orders = {"job": "orders", "hedgerow_target": "inventory"}

        async def fired(since):
            period = f"{(time.time() - since) * 1000:.0f}ms"
            return {
                each["alertname"] for each in await prometheus.now(f'ALERTS{{alertstate="firing"}}[{period}]')
            }

        async def play(alert, *requests, **conditions):
            """Gives what the alert's documented query finds while it fires."""
            chain.reset()
            await prometheus.until("absent(ALERTS)")
            since = time.time()
            async with shopping(chain, *requests, **conditions):
                await prometheus.until(f'ALERTS{{alertname="{alert}", alertstate="firing"}}')
                culprits = await prometheus.until(QUERIES[alert][0])
            # Rejections count against a replica, and in so short a window one may get more than its share.
            by_chance = {"HedgerowReplicaLeftOut"} if alert == "HedgerowRateLimited" else set()
            assert await fired(since) - by_chance == {alert}
            return culprits

        # Healthy: hedges cover a slow tail, a retry covers a rare failure, and some items are sold out.
        ordinary = Faults("ok " * 9 + "stall " + "ok " * 9 + "fail", seconds=0.1)
        async with shopping(
            chain, READ, HEDGED_READ, HEDGED_READ, "POST /checkout/unicorn", inventory=ordinary
        ):
            await prometheus.until("hedgerow_hedges_won_total >= 2")
            await prometheus.until('sum(hedgerow_call_duration_seconds_count{job="shopper"}) >= 80')
        assert not await fired(prometheus.started)

        slow = await play(
            "HedgerowReplicaSlow",
            READ,
            inventory=Faults("stall", seconds=0.8, replica=1),
            at_once=6,
            pause=0.3,
        )
        # The hops above wait for that replica, so they may be listed too.
        slow = [each for each in slow if each["job"] == "orders"]
        assert slow == [from_orders | {"hedgerow_replica": replicas[1]}]

        limited = await play("HedgerowRateLimited", READ, inventory=Faults("limit ok ok ok", seconds=0.05))
        assert limited == [from_orders | {"hedgerow_operation": "shop.Inventory/GetStock"}]

        stalled = Faults("stall", seconds=5)
        short = await play("HedgerowCallsTimingOut", HEDGED_READ, deadline=0.4, inventory=stalled, at_once=4)
        assert short == [{"job": "shopper", "hedgerow_target": "edge", "hedgerow_deadline_source": "block"}]

        outage = await play("HedgerowCallsFailing", READ, inventory=Faults("fail"))
        assert outage == [from_orders | {"error_type": "UNAVAILABLE"}]

        dead = await play("HedgerowReplicaLeftOut", READ, inventory=Faults("dead", replica=2))
        assert {each["hedgerow_replica"] for each in dead} == {replicas[2]}

        queries = [each["expr"] for panel in DASHBOARD["panels"] for each in panel.get("targets", ())]
        queries = [re.sub(r"\$(job|target)\b", ".+", query) for query in queries]
        queries += QUERIES["Choosing timeouts"]
        assert len(queries) > 20 and not [query for query in queries if not await prometheus.ever(query)]
        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert "inventory" in await prometheus.ask(f"label/{label}/values", **{"match[]": series})
