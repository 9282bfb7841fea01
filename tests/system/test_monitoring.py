"""The metrics, the alert rules and Grafana's queries, with the real Prometheus."""

import asyncio
import json
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from fedgant.cli.hosting.listeners import ListenOptions, plan_listeners, plan_metrics
from fedgant.common.errors import FedgantError
from fedgant.common.wire import http_server
from fedgant.common.wire.network import Address
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.metrics import measure
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.metrics_listener import MetricsListener
from fedgant.server.storage.folders import RunFolder
from support import REPOSITORY
from support.commands import QUICK, eventually, fedgant, flags, free_port, started
from support.states import trained

MANUAL = (REPOSITORY / "docs" / "monitoring.md").read_text()
LONG = {"federation.rounds": 9999, "evaluation.holdout": 0.2, "scoring.evidence": "none"}
MONITORING = REPOSITORY / "docker" / "monitoring"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="it needs Debian's prometheus package",
)
fetch = build_opener(ProxyHandler({})).open


@needs_prometheus
def test_the_rules_pass_their_unit_tests():
    for check in ("check config prometheus.yml", "test rules alerts.test.yml"):
        subprocess.run(["promtool", *check.split()], cwd=MONITORING, check=True)
    rules, tests = ((MONITORING / name).read_text() for name in ("alerts.yml", "alerts.test.yml"))
    for name in re.findall(r"alert: (\w+)", rules):
        assert f"alertname: {name}" in tests
        assert f"| `{name}` |" in MANUAL


@contextmanager
def prometheus(target):
    """It has the shipped config and rules, but waits for nothing. Gives a function to query it."""
    config = (MONITORING / "prometheus.yml").read_text().replace("15s", "400ms")
    Path("prometheus.yml").write_text(config.replace("127.0.0.1:9464", target))
    Path("alerts.yml").write_text(re.sub(" +for: .*", "", (MONITORING / "alerts.yml").read_text()))
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        with suppress(URLError, ConnectionError):
            url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
            return json.load(fetch(url))["data"]["result"]

    # Debian's build would otherwise use the system's own config and data.
    own = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    with started(*own, "--web.listen-address", address, program="prometheus"):
        yield query


@needs_prometheus
def test_prometheus_follows_a_run_through_a_crash_to_its_end(launch):
    address = f"127.0.0.1:{free_port()}"
    command = ["run", "--out=run", "--metrics", address, *flags(QUICK | LONG)]
    panels = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    with prometheus(address) as query:
        run = launch(*command)
        for expression in queries:
            filled = expression.replace("$job", "fedgant").replace("$instance", ".*")
            # This run has no warning to count.
            eventually(partial(query, filled.replace("> 0", ">= 0")))
        text = fetch(f"http://{address}/metrics").read()
        subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
        assert b"shard" not in text
        names = set(re.findall(r"^fedgant_\w+|^[^#].*", text.decode(), re.MULTILINE))
        assert set(re.findall(r"fedgant_\w+", (MONITORING / "alerts.yml").read_text())) <= names
        documented = {name for name in names if f"`{name}`" in MANUAL}
        assert all(name.startswith("fedgant_process_") for name in names - documented)

        down = 'ALERTS{alertname="FedgantCoordinatorDown", alertstate="firing"}'
        assert not query(down)
        run.kill()
        eventually(partial(query, down))
        fedgant("stop", "run")
        run = launch(*command)
        run.finish()
        eventually(lambda: query("up == 0") and not query(down))


def test_the_series_are_the_same_for_any_number_of_clients_and_rounds():
    def samples(losses, rounds_done, hidden=False):
        state = trained(losses, rounds_done)
        privacy = state.settings.privacy.model_copy(update={"show_class_counts": not hidden})
        settings = state.settings.model_copy(update={"privacy": privacy})
        charter = state.charter.model_copy(update={"settings": settings})
        with (folder := RunFolder(Path(f"{len(losses)}-{hidden}"))).claimed():
            folder.store.create(charter)
            ledger = Ledger(folder)
        ledger.state = replace(state, charter=charter)
        found = (s for family in measure(ledger, StatusFeed(ledger)) for s in family.samples)
        return {(sample.name, *sample.labels.values()): sample.value for sample in found}

    few, loss = samples({"a": 1.7, "b": 0.01}, 2), ("fedgant_train_loss",)
    assert few.keys() == samples({f"site {n}": 1 for n in range(100)}, 9).keys()
    assert (few[loss], few["fedgant_warnings", "high-loss"]) == (pytest.approx(0.855), 1)
    assert few["fedgant_diffs_total", "accepted"] == 4
    assert loss not in samples({"a": 1.7}, 2)
    hidden = samples({"a": 1.7, "b": 0.01}, 2, hidden=True)
    assert (loss in hidden, hidden["fedgant_warnings", "high-loss"]) == (False, 0)


def test_callers_of_the_port_cannot_use_up_the_coordinators_open_files(monkeypatch):
    async def answer_to_the_second():
        async with MetricsListener(None, Address("127.0.0.1", 0)) as listener:
            dial = partial(socket.create_connection, ("127.0.0.1", listener.address.port), 5)
            with dial(), dial() as second:
                return second.recv(1)

    monkeypatch.setattr(http_server, "MOST_CONNECTIONS", 1)
    assert asyncio.run(answer_to_the_second()) == b""


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("9464", "--metrics needs a host and a port"),
        ("127.0.0.1", "--metrics needs a host and a port"),
        ("127.0.0.1:99999", "is not an address"),
        ("127.0.0.1:{listen}", "is for the clients"),
        ("127.0.0.1:{taken}", "is in use.* another port with --metrics"),
    ],
)
def test_a_bad_address_is_refused_before_the_run_starts(given, problem):
    listeners = plan_listeners(ListenOptions(f"127.0.0.1:{(listen := free_port())}"))
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(FedgantError, match=problem),
    ):
        plan_metrics(given.format(listen=listen, taken=taken.getsockname()[1]), listeners)
