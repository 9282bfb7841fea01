"""`docker compose up` on a real engine, in a copy of the checkout."""

import json
import os
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support import REPOSITORY
from support.browser import chromium, texts
from support.commands import FEDGANT, eventually, fedgant, free_port, started
from support.datasets import write_folder

pytestmark = pytest.mark.docker

PATIENCE = 1800


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    skipped = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "runs", "benchmarks")
    shutil.copytree(REPOSITORY, "project", ignore=skipped)
    monkeypatch.chdir("project")
    Path("runs").mkdir()
    monkeypatch.setenv("COMPOSE_PROJECT_NAME", f"fedgant-test-{uuid.uuid4().hex[:8]}")
    for name in ("STATUS_PORT", "DASHBOARD_PORT"):
        monkeypatch.setenv(name, str(free_port()))
    yield
    compose("down", "--volumes")


def compose(*arguments):
    return subprocess.check_output(["docker", "compose", *arguments], text=True)


def rounds_seen_from_the_host():
    command = [FEDGANT, "status", f"127.0.0.1:{os.environ['STATUS_PORT']}", "--json"]
    answer = subprocess.run(command, capture_output=True, check=False)
    return answer.returncode == 0 and json.loads(answer.stdout)["rounds"]


def wait_for_rounds(up):
    def have_begun():
        assert up.process.poll() is None, up.output
        assert "Error:" not in up.output, up.output
        return rounds_seen_from_the_host()

    eventually(have_begun, PATIENCE)


def finish(up):
    up.process.wait(PATIENCE)
    up.finish()
    containers = [json.loads(line) for line in compose("ps", "--all", "--format=json").splitlines()]
    assert {(c["State"], c["ExitCode"]) for c in containers} == {("exited", 0)}, up.output
    return [container["Service"] for container in containers]


def reports():
    return [path.read_text() for path in sorted(Path("runs").glob("*/report.json"))]


def test_up_again_with_more_as_many_and_fewer_clients(monkeypatch):
    for clients in (3, 5, 5, 2):
        monkeypatch.setenv("CLIENTS", str(clients))
        earlier = reports()
        with started("compose", "up", program="docker") as up:
            wait_for_rounds(up)
            assert ": training" in subprocess.check_output(["make", "status"], text=True)
            assert published_beyond_loopback() == set()
            assert compose("exec", "-T", "coordinator", "id", "-u") == "1000\n"
            assert finish(up).count("client") == clients
        *kept, newest = reports()
        assert kept == earlier
        shares = [client["share"] for client in json.loads(newest)["clients"]]
        assert (len(shares), sum(shares)) == (clients, pytest.approx(1))
        status = subprocess.check_output(["make", "status"], text=True)
        assert f"shard-{clients}" in status
        assert f"shard-{clients + 1}" not in status
    closed = {path.name for path in Path("runs").glob("2*/*") if not path.stat().st_mode & 0o004}
    assert closed == {"coordinator.log"}


def test_the_page_shows_the_run_and_keeps_its_result_when_up_has_ended(monkeypatch):
    monkeypatch.setenv("CLIENTS", "2")
    with chromium() as browser, started("compose", "up", program="docker") as up:
        wait_for_rounds(up)
        tab = browser.new_page()
        tab.goto(up.expect(r"The dashboard is at (http://localhost:\d+/)")[1])
        expect(tab.locator(".clients tbody th a")).to_have_text(
            ["shard-1", "shard-2"], timeout=120_000
        )
        assert "dashboard" in finish(up)
        expect(tab.locator("#offline")).to_contain_text("this page keeps the run's result")
        (report,) = map(json.loads, reports())
        assert set(texts(tab, "td.share")) == {f"{c['share']:.1%}" for c in report["clients"]}
        with tab.expect_download() as saved:
            tab.click("#save-report")
        assert report["model_sha256"] in saved.value.path().read_text()


def test_up_resumes_after_ctrl_c(monkeypatch):
    monkeypatch.setenv("CLIENTS", "3")
    with started("compose", "up", program="docker") as up:
        wait_for_rounds(up)
        os.killpg(up.process.pid, signal.SIGINT)
        up.process.wait(PATIENCE)
    eventually(lambda: not compose("ps", "--quiet", "--status=running").strip())
    assert reports() == []
    with started("compose", "up", program="docker") as up:
        finish(up)
        assert "Resuming" in up.output
    (report,) = map(json.loads, reports())
    assert {len(round_["reported"]) for round_ in report["rounds"]} == {3}
    assert len(list(Path("runs").glob("2*"))) == 1


def test_clients_wait_for_a_killed_coordinator_and_up_resumes(monkeypatch):
    monkeypatch.setenv("CLIENTS", "2")
    with started("compose", "up", program="docker") as first:
        wait_for_rounds(first)
        compose("kill", "coordinator")
        first.expect("Lost the coordinator")
        with started("compose", "up", program="docker") as second:
            finish(second)
            assert "Resuming" in second.output
    (report,) = map(json.loads, reports())
    assert {len(round_["reported"]) for round_ in report["rounds"]} == {2}


def test_replicas_keep_their_receipts_through_a_kill_and_after_down(monkeypatch):
    monkeypatch.setenv("CLIENTS", "2")

    def receipts():
        return sorted(Path("runs/clients").glob("*/shard-*/receipt.json"))

    with started("compose", "up", program="docker") as up:
        wait_for_rounds(up)
        eventually(lambda: all(" kind=diff " in file.read_text() for file in receipts()), PATIENCE)
        compose("kill", "client")
        before = [json.loads(file.read_text()) for file in receipts()]
        compose("start", "client")
        up.process.wait(PATIENCE)
    compose("down", "--volumes")
    (run,) = Path("runs").glob("2*")
    key = (run / "state/key-fingerprint").read_text().strip()
    for file, earlier in zip(receipts(), before, strict=True):
        assert file.stat().st_mode & 0o004
        assert all(folder.stat().st_mode & 0o001 for folder in file.parents[:3])
        assert earlier["sent"].items() < json.loads(file.read_text())["sent"].items()
    given = [f"--receipt={file}" for file in receipts()]
    output = fedgant("verify", *given, f"--report={run}", f"--key={key}")
    assert output.count("has signed for the terms") == 2
    fedgant("export", run, "handout")
    output = fedgant("verify", "handout", *given, f"--key={key}")
    assert len(re.findall(r"agrees. It covers the terms, (\d+) of its \1 diffs", output)) == 2


def published_beyond_loopback():
    containers = map(json.loads, compose("ps", "--format=json").splitlines())
    ports = [port for container in containers for port in container["Publishers"]]
    return {p["TargetPort"] for p in ports if p["PublishedPort"] and p["URL"] != "127.0.0.1"}


def test_a_remote_client_in_a_container_joins_the_replicas(monkeypatch):
    port = free_port()
    for name, value in {"CLIENTS": 2, "SEATS": 3, "TLS_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    remote = Path("remote").absolute()
    remote.mkdir()
    with started("compose", "up", program="docker") as up:
        eventually(lambda: up.process.poll() or "shard-2 joined" in up.output, PATIENCE)
        invite = ["fedgant", "invite", "/runs", "north", "--address", f"localhost:{port}"]
        said = compose("exec", "-T", "coordinator", *invite, "--output", "/tmp/north.invite")
        assert "The running coordinator takes it now" in said
        compose("cp", "coordinator:/tmp/north.invite", remote)
        assert (remote / "north.invite").stat().st_mode & 0o777 == 0o600
        assert published_beyond_loopback() == {50052}
        assert "only invited callers" in fedgant("status", f"localhost:{port}", code=2)
        plaintext = f"127.0.0.1:{os.environ['STATUS_PORT']}"
        assert "is an invited name" in fedgant("join", plaintext, "--name=north", code=2)
        docker = ["run", "--rm", "--network=host", f"--user={os.getuid()}:{os.getgid()}"]
        docker += ["-v", f"{remote}:/work", "-w", "/work", "fedgant", "join", "north.invite"]
        assert "The share of north" in fedgant(*docker, program="docker")
        finish(up)
    (report,) = map(json.loads, reports())
    assert [client["name"] for client in report["clients"]] == ["north", "shard-1", "shard-2"]
    assert list(remote.rglob("receipt.json"))


def test_own_config_data_and_model(monkeypatch):
    write_folder("my data/photos", bag=40, trouser=40)
    shutil.copy(REPOSITORY / "tests/support/models.py", "my data/mine.py")
    Path("mine.yaml").write_text(
        "model: mine:with_batch_norm\n"
        "data: {train: photos, shape: [1, 28, 28]}\n"
        "federation: {rounds: 2}\n"
        "scoring: {gant: {steps: 20}}\n"
    )
    variables = {"CONFIG": "mine.yaml", "DATA": "my data", "MODEL": "mine:with_batch_norm"}
    for name, value in (variables | {"CLIENTS": "2"}).items():
        monkeypatch.setenv(name, value)
    with started("compose", "up", program="docker") as up:
        finish(up)
    (report,) = map(json.loads, reports())
    assert report["images"]["classes"] == ["bag", "trouser"]
    assert [client["samples"] for client in report["clients"]] == [40, 40]


def test_a_private_run_with_masks(monkeypatch):
    Path("mine.yaml").write_text(
        "model: group-norm-cnn\n"
        "federation: {rounds: 2}\n"
        "privacy: {epsilon: 3, secure_aggregation: true}\n"
        "scoring: {method: retraining, evidence: none}\n"
    )
    monkeypatch.setenv("CONFIG", "mine.yaml")
    monkeypatch.setenv("CLIENTS", "3")
    with started("compose", "up", program="docker") as up:
        finish(up)
    (report,) = map(json.loads, reports())
    assert [2.9 < client["privacy"]["epsilon"] <= 3 for client in report["clients"]] == [True] * 3


def test_the_image_takes_the_build_of_torch_that_is_asked_for(monkeypatch):
    monkeypatch.setenv("TORCH", "torch==0.0.1")
    build = subprocess.run(["docker", "compose", "build"], capture_output=True, text=True)
    assert "No matching distribution found for torch==0.0.1" in build.stdout + build.stderr


def test_the_gpu_override_reserves_gpus_and_keeps_the_replicas(monkeypatch):
    monkeypatch.setenv("CLIENTS", "7")
    files = ["-f", "docker-compose.yml", "-f", "docker/compose.gpu.yml"]
    services = json.loads(compose(*files, "config", "--format=json"))["services"]
    assert services["client"]["deploy"]["replicas"] == 7
    for name in ("coordinator", "client"):
        (device,) = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert device["capabilities"] == ["gpu"]
