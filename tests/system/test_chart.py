"""What the Helm chart renders, and its probe. test_kubernetes.py runs it on a cluster."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from fedgant.cli.main import app
from support import REPOSITORY
from support.certificates import write_certificates
from support.cluster import CHART
from support.commands import QUICK, await_output, flags, free_port

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not installed")

COORDINATOR = {"role": "coordinator", "image": "fedgant", "coordinator.config": "seed: 1"}
CLIENT = {"role": "client", "image": "fedgant", "client.inviteSecret": "invite"}
TEXT = '--$(https_proxy) $$ "a": {{ b }} #\\\n---\n- é, \u2028 \x1b'


def helm(*arguments, values, code=0):
    nested = {}
    for key, value in values.items():
        *sections, last = key.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[last] = value
    Path("values.json").write_text(json.dumps(nested, default=str))
    command = ["helm", *arguments, CHART, "--values=values.json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == code, ended.stdout + ended.stderr
    return ended.stderr if code else ended.stdout


def rendered(values, *arguments):
    output = helm("template", "no", *arguments, values=values)
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(output)}


def pod_of(objects):
    (pod,) = (
        one["spec"]["template"] for one in objects.values() if "template" in one.get("spec", ())
    )
    return pod


def container_of(objects):
    return pod_of(objects)["spec"]["containers"][0]


def options_of(objects):
    """As Kubernetes expands the command, and as fedgant then parses it."""
    words = [
        re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", word)
        for word in container_of(objects)["command"]
    ]
    name, *arguments = words[words.index("fedgant") + 1 :]
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@needs_helm
@pytest.mark.parametrize("values", [COORDINATOR, CLIENT, CLIENT | {"paused": True}])
def test_it_passes_lint_and_has_no_rights(values):
    helm("lint", "--strict", values=values)
    objects = rendered(values)
    pod, own = pod_of(objects)["spec"], container_of(objects)["securityContext"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert pod["automountServiceAccountToken"] is False
    assert own["readOnlyRootFilesystem"]
    claim = objects["PersistentVolumeClaim", "no"]
    assert claim["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}


@needs_helm
def test_a_client_consents_to_nothing_by_default():
    given = {name for name, value in options_of(rendered(CLIENT)).items() if value}
    assert given == {"target", "states", "wait", "device"}


@needs_helm
def test_each_value_of_a_client_reaches_its_flag():
    paths = dict.fromkeys(["data", "validation", "dataRoot", "shareable"], Path(TEXT))
    texts = {"model": TEXT, "coordinatorKey": "007", "wait": "2h"}
    switches = ["shareSamples", "shareModels", "requireSecureAggregation", "withholdScores"]
    switches += ["withholdActivity"]
    numbers = {"epochs": 3, "maxSamples": 2_000_000, "maxEpsilon": 0, "maxTotalEpsilon": 1e-7}
    wanted = paths | texts | dict.fromkeys(switches, True) | numbers | {"maxRounds": 9}
    values = {f"client.{key}": value for key, value in (wanted | {"peers": TEXT}).items()}
    objects = rendered(CLIENT | values | {"dataClaim": "a"}, "--set=client.requireEpsilon=0.5")
    options = options_of(objects)
    for key, value in (wanted | {"requireEpsilon": 0.5}).items():
        assert options.pop(re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", key)) == value
    assert objects["ConfigMap", "no"]["data"] == {Path(options.pop("peers")).name: TEXT}
    # The invite gives the name, and the chart the rest.
    assert options.keys() == {"target", "name", "state", "states", "device"}


@needs_helm
def test_the_config_stays_as_written_and_a_change_replaces_the_pod():
    config = f"training: {{lr: 1e-3}}\ndata: {{classes: [no, 010]}}\n# {TEXT}"
    objects = rendered(COORDINATOR | {"coordinator.config": config})
    assert objects["ConfigMap", "no"]["data"] == {Path(options_of(objects)["config"]).name: config}
    assert pod_of(objects) != pod_of(rendered(COORDINATOR))


@needs_helm
def test_only_other_values_make_another_job():
    changes = [{}, {}, {"client.retries": 1}, {"client.peers": "a"}, {"client.peers": "b"}]
    jobs = [key for change in changes for key in rendered(CLIENT | change) if key[0] == "Job"]
    assert jobs[0] == jobs[1]
    assert len(set(jobs)) == 4


@needs_helm
def test_a_published_coordinator_keeps_its_metrics_inside():
    metrics = {"enabled": True, "serviceMonitor": True, "serviceMonitorLabels": {"a": TEXT}}
    service = {"type": "LoadBalancer", "port": 443, "annotations": {"a": TEXT}}
    values = {"coordinator.metrics": metrics, "coordinator.service": service}
    objects = rendered(COORDINATOR | values)
    outer, inner = objects["Service", "no"], objects["Service", "no-metrics"]
    assert [port["port"] for port in outer["spec"]["ports"]] == [443]
    assert outer["metadata"]["annotations"] == {"a": TEXT}
    assert "type" not in inner["spec"]
    (port,) = inner["spec"]["ports"]
    assert options_of(objects)["metrics"] == f"0.0.0.0:{port['targetPort']}"
    monitor, labels = objects["ServiceMonitor", "no"]["spec"], inner["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert monitor["endpoints"] == [{"port": port["name"]}]


@needs_helm
def test_a_gpu_is_asked_for_and_required_but_not_held_while_paused():
    values = CLIENT | {"gpu": True, "resources.limits": {"memory": "8Gi"}}
    objects = rendered(values)
    assert container_of(objects)["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 1}
    assert options_of(objects)["device"] == "cuda"
    assert "limits" not in container_of(rendered(values | {"paused": True}))["resources"]


@needs_helm
@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({}, "--set role=coordinator"),
        (CLIENT | {"role": "server"}, "'coordinator'|\"coordinator\""),
        (CLIENT | {"image": ""}, "--set image="),
        (CLIENT | {"client.inviteSecret": ""}, "kubectl create secret"),
        (CLIENT | {"client.requireEpsilom": 3}, "requireEpsilom"),
        (CLIENT | {"client.requireEpsilon": "three"}, "requireEpsilon"),
        (CLIENT | {"client.shareSamples": "false"}, "shareSamples"),
        (CLIENT | {"client.data": "photos"}, "--set dataClaim="),
        (CLIENT | {"dataClaim": "photos"}, "--set client.data="),
        (CLIENT | {"user": 0}, "user"),
        (COORDINATOR | {"coordinator.config": ""}, "--set-file coordinator.config="),
        (COORDINATOR | {"coordinator.config": "labs.yaml"}, "not its path"),
        (COORDINATOR | {"coordinator.run": "../tmp"}, "run"),
        (COORDINATOR | {"coordinator.metrics.serviceMonitor": True}, "metrics.enabled"),
        (COORDINATOR | {"coordinator.service.nodePort": 30051}, "type=NodePort"),
    ],
)
def test_a_mistake_is_named(values, words):
    assert re.search(words, helm("template", "north", values=values, code=1))


@needs_helm
def test_a_name_that_no_service_can_have_is_refused():
    assert "small letters" in helm("template", "1.a", values=COORDINATOR, code=1)


def test_the_probe_speaks_tls_beside_the_operators_certificate(launch):
    def probe():
        command = [sys.executable, REPOSITORY / "docker" / "healthcheck.py", "run"]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert "Traceback" not in ended.stderr
        return ended.returncode

    assert probe() == 1
    cert, key = write_certificates()
    listen = f"--listen=127.0.0.1:{free_port()}", f"--tls-cert={cert}", f"--tls-key={key}"
    serve = launch("serve", "--out=run", *listen, *flags(QUICK))
    await_output(serve, "It listens")
    assert probe() == 0
    serve.kill()
    assert probe() == 1
