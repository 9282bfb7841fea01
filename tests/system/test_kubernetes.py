"""The Helm chart on a real one-node cluster, used as docs/kubernetes.md says."""

import json
import os
import re
import stat
import sys
from pathlib import Path

import pytest
import yaml

from fedgant.common.files import file_sha256
from support.certificates import write_certificates
from support.cluster import NODE, Namespace, Release, running_cluster, save_images, until
from support.commands import fedgant
from support.datasets import write_folder
from support.gateways import NAME, PASSWORD, daemon, needs, open_folder, squid_command

pytestmark = [
    pytest.mark.kubernetes,
    needs("helm", "kubectl", "etcd", "kube-apiserver", "kubelet", "containerd", "squid"),
    pytest.mark.skipif(not Path("/sys/fs/cgroup/memory").is_dir(), reason="needs cgroup v1"),
]

ROUNDS = 40
CONFIG = {
    "data": {"classes": ["bag", "sneaker", "trouser"], "shape": [1, 28, 28]},
    "federation": {"clients": 2, "rounds": ROUNDS},
    "training": {"epochs": 6, "lr": 0.003},
    "audition": {"epochs": 4},
    "scoring": {"gant": {"steps": 5}},
}
RADIOLOGY = 2000
"""The group that may read the images."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with running_cluster(folder, os.getenv("IMAGES") or save_images(folder / "images.tar")):
        yield folder


@pytest.fixture
def namespace(cluster):
    made = Namespace(cluster)
    yield made
    # pytest shows this if the test has failed.
    print(made.kubectl("get", "all,events"))
    print(made.kubectl("logs", "--selector=app.kubernetes.io/name=fedgant", "--prefix", code=None))
    made.kubectl("delete", "namespace", made.name)


def config_flag(config):
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return "--set-file=coordinator.config=config.yaml"


def address_of(namespace, service):
    spec = namespace.get("service", service)["spec"]
    return f"{spec['clusterIP']}:{spec['ports'][0]['port']}"


def invite(namespace, hub, name, *flags, run="first"):
    """Makes an invite and its Secret, and gives the flag that names that."""
    secret, file = f"{name}-{run}", f"/tmp/{name}.invite"
    flags = flags or [f"--address={address_of(namespace, 'hub')}"]
    hub.exec("fedgant", "invite", f"/volume/{run}", name, f"--output={file}", *flags)
    create = "create", "secret", "generic", secret, "--from-file=invite=/dev/stdin"
    namespace.kubectl(*create, input=hub.exec("cat", file))
    return f"--set=client.inviteSecret={secret}"


def data_flag(namespace, name, skip=0):
    """Gives a site images that only root and one group may read."""
    folder = write_folder(f"{name}-data/photos", skip, bag=40, sneaker=40, trouser=40).parent
    for path in [folder, *folder.rglob("*")]:
        os.chown(path, 0, RADIOLOGY)
        path.chmod(0o750 if path.is_dir() else 0o640)
    namespace.claim_folder(f"{name}-data", folder)
    return f"--set=dataClaim={name}-data,client.data=photos,supplementalGroups={{{RADIOLOGY}}}"


def status_of(hub, run="first"):
    return json.loads(hub.exec("fedgant", "status", f"/volume/{run}", "--json"))


def rounds_in(log):
    return {int(number) for number in re.findall(r"round=(\d+)", log)}


def fetch(namespace, url):
    program = (
        "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], timeout=20).read().decode())"
    )
    return namespace.run(sys.executable, "-c", program, url, code=None)


def rounds_in_metrics(namespace):
    metrics = fetch(namespace, f"http://{address_of(namespace, 'hub-metrics')}/metrics")
    found = re.search(r"^fedgant_rounds_done (.*)", metrics, re.MULTILINE)
    return found and float(found[1])


def report_from_the_dashboard(namespace, hub):
    with namespace.in_background("exec", "hub-0", "--", "fedgant", "dashboard", "/volume/first"):
        # A forward ends at its first connection that the pod refuses.
        probe = "import socket; print(socket.socket().connect_ex(('127.0.0.1', 8050)))"
        until(lambda: hub.exec("python", "-c", probe) == "0\n")
        with namespace.in_background("port-forward", "hub-0", "8050"):
            url = "http://127.0.0.1:8050/report.html"
            return until(lambda: "</html>" in (page := fetch(namespace, url)) and page)


def modes(folder):
    return {(stat.S_IMODE(p.stat().st_mode), p.stat().st_gid) for p in Path(folder).rglob("*")}


def offer_gpus(namespace, count):
    patch = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(count)}}})
    namespace.kubectl("patch", "node", "node", "--subresource=status", f"--patch={patch}")


def restarts(release):
    return sum(container["restartCount"] for container in release.containers())


def test_a_run_outlives_its_pods_and_ends_as_an_undisturbed_one(namespace):
    hub = Release(namespace, "hub", "coordinator")
    hub.install(config_flag(CONFIG), "--set=coordinator.metrics.enabled=true")
    north, south = sites = [Release(namespace, name, "client") for name in ("north", "south")]
    for index, site in enumerate(sites):
        data = data_flag(namespace, site.name, 40 * index)
        site.install(invite(namespace, hub, site.name), data, "--set=client.shareSamples=true")

    until(lambda: 2 in rounds_in(hub.log()))
    hub.delete_pod()
    until(lambda: "Resuming run" in hub.log() and "Diff accepted" in hub.log())
    north.delete_pod()
    assert 2 <= until(lambda: rounds_in_metrics(namespace)) < ROUNDS
    assert [site.outcome() for site in sites] == ["Complete", "Complete"]
    assert "Lost the coordinator" in south.log()
    assert 2 < min(rounds_in(north.log()) - {0}) < ROUNDS
    assert (len(south.pods()), restarts(hub)) == (1, 0)
    assert rounds_in_metrics(namespace) == ROUNDS
    assert "south" in report_from_the_dashboard(namespace, hub)

    hub.exec("fedgant", "export", "/volume/first", "/tmp/export")
    hub.copy_out("/tmp/export", "export")
    north.upgrade("--set=paused=true")
    (state,) = north.exec("sh", "-c", "ls -d /volume/*/north-*").split()
    north.copy_out(state, "north-results")
    fedgant("verify", "export", "--receipt=north-results")

    run_again_with_a_certificate_and_a_proxy(namespace, hub, sites)
    models = [hub.volume / "second", Path("export"), Path("north-results")]
    assert len({file_sha256(folder / "model.safetensors") for folder in models}) == 1

    hub.uninstall()
    hub.install(config_flag(CONFIG), "--set=paused=true")
    hub.exec("fedgant", "purge", "/volume/first")
    hub.upgrade("--set=paused=false")
    hub.exec("fedgant", "verify", "/volume/first")
    assert (status_of(hub)["phase"], restarts(hub)) == ("done", 0)


def run_again_with_a_certificate_and_a_proxy(namespace, hub, sites):
    """Only the proxy knows the name that the sites dial."""
    cert, key = write_certificates(NAME)
    namespace.kubectl("create", "secret", "tls", "own", f"--cert={cert}", f"--key={key}")
    url = f"--from-literal=url=http://nurse:{PASSWORD}@{NODE}:3128"
    namespace.kubectl("create", "secret", "generic", "proxy", url)
    hub.upgrade(
        "--set=coordinator.run=second,coordinator.tlsSecret=own,coordinator.service.port=443"
    )
    hub.copy_in("ca.pem", "/tmp/ca.pem")
    where = f"--address={NAME}:443", "--tls-ca=/tmp/ca.pem"
    with open_folder() as folder:
        squid = squid_command(folder, namespace.get("service", "hub")["spec"]["clusterIP"])
        with daemon(namespace.in_network(*squid), cwd=folder):
            for site in sites:
                secret = invite(namespace, hub, site.name, *where, run="second")
                site.upgrade(secret, "--set=paused=false,proxySecret=proxy")
            assert [site.outcome() for site in sites] == ["Complete", "Complete"]


def test_an_operator_mends_a_wrong_config_and_a_failed_run(namespace):
    hub = Release(namespace, "hub", "coordinator")
    hub.install(config_flag({"federation": {"round": 3}}))
    until(lambda: "federation.round" in hub.log())
    federation = {"clients": 2, "quorum": 2, "rounds": 10_000}
    config = CONFIG | {"federation": federation, "scoring": {"evidence": "none"}}
    hub.upgrade(config_flag(config), "--set=paused=true")
    north, south = sites = [Release(namespace, name, "client") for name in ("north", "south")]
    for site in sites:
        site.install(invite(namespace, hub, site.name), data_flag(namespace, site.name))
    hub.upgrade("--set=paused=false")
    until(lambda: 2 in rounds_in(hub.log()))

    north.exec("flock", "--nonblock", "/volume/.north.lock", "true", code=1)
    north.upgrade("--set=client.wait=1h")
    until(lambda: "Joined run" in north.log())
    south.uninstall()
    hub.exec("fedgant", "amend", "/volume/first", "--set=federation.round_timeout=5s")
    until(lambda: "The same command tries again" in hub.log())
    assert status_of(hub)["phase"] == "failed"
    until(lambda: any(pod["status"]["phase"] == "Failed" for pod in north.pods()))
    assert restarts(hub) == 0

    hub.exec("fedgant", "revoke", "/volume/first", "south")
    changes = "--set=federation.quorum=1", "--set=federation.round_timeout=1h"
    hub.exec("fedgant", "amend", "/volume/first", *changes)
    hub.delete_pod()
    until(lambda: "Diff accepted" in hub.log())
    hub.exec("fedgant", "stop", "/volume/first")
    assert north.outcome() == "Complete"
    assert status_of(hub)["phase"] == "done"


def test_a_client_waits_for_a_gpu_and_does_not_repeat_wrong_input(namespace):
    hub, north = Release(namespace, "hub", "coordinator"), Release(namespace, "north", "client")
    hub.install(config_flag(CONFIG), "--set=paused=true")
    north.install(invite(namespace, hub, "north"), "--set=gpu=true")
    until(lambda: "Insufficient nvidia.com/gpu" in json.dumps(north.pods()))
    # The node only claims to have one, so the pod is placed and then finds none.
    offer_gpus(namespace, 1)
    assert north.outcome() == "Failed"
    (container,) = north.containers()
    assert container["state"]["terminated"]["exitCode"] == 2
    assert "--device" in container["state"]["terminated"]["message"]

    (job,) = north.all("jobs")
    namespace.kubectl("delete", "job", job["metadata"]["name"])
    north.upgrade()
    assert north.outcome() == "Failed"
    offer_gpus(namespace, 0)


def test_a_site_keeps_its_key_private_and_its_images_untouched(namespace):
    north, data = Release(namespace, "north", "client"), data_flag(namespace, "north")
    keys = set()
    for _ in range(2):
        north.install(data, "--set=paused=true,user=4321,group=4322")
        keys.add(north.exec("fedgant", "key", "north"))
        assert north.exec("id", "-u") == "4321\n"
        assert "Read-only file system" in north.exec("touch", "/cache/file", code=1)
        north.exec("test", "!", "-e", "/var/run/secrets/kubernetes.io")
        north.uninstall()
    assert len(keys) == 1
    assert modes(north.volume / ".state/fedgant/signing-keys") == {(0o600, 4322)}
    assert modes("north-data") == {(0o750, RADIOLOGY), (0o640, RADIOLOGY)}
    # So the level that the chart's pods have met is enforced.
    assert "violates PodSecurity" in namespace.kubectl("run", "plain", "--image=pause", code=1)
