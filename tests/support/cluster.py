"""A one-node Kubernetes cluster, and the chart's releases in it."""

import contextlib
import json
import shutil
import subprocess
import time
import uuid
from pathlib import Path

from support import REPOSITORY
from support.gateways import daemon

CHART = REPOSITORY / "docker" / "chart"
IMAGE = "fedgant-test"
NODE = "10.200.0.1"
PATIENCE = 900


def save_images(archive):
    """Builds the project's image, and from it the one that holds each pod's namespaces."""
    build = ["docker", "build", "--quiet", "--tag"]
    subprocess.run([*build, IMAGE, "--file", "docker/Dockerfile", "."], cwd=REPOSITORY, check=True)
    pause, recipe = f"{IMAGE}-pause", f'FROM {IMAGE}\nENTRYPOINT ["sleep", "infinity"]\n'
    subprocess.run([*build, pause, "-"], input=recipe, text=True, check=True)
    subprocess.run(["docker", "save", "--output", archive, IMAGE, pause], check=True)
    return archive


def until(condition):
    """Like `eventually`, for conditions that cost a process each."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(1)
    return result


@contextlib.contextmanager
def running_cluster(folder, images):
    """Gives the cluster's folder once its node is ready, and deletes it afterwards."""
    command = Path(__file__).with_suffix(".sh"), folder, Path(images).resolve()
    script = subprocess.Popen(["setpriv", "--pdeathsig", "TERM", *command])
    try:
        until(lambda: (folder / "ready").exists() or script.poll() is not None)
        assert script.poll() is None
        yield folder
    finally:
        script.terminate()
        script.wait()
        shutil.rmtree(folder)


class Namespace:
    """A new namespace that enforces the "restricted" Pod Security level."""

    def __init__(self, cluster):
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self._cluster = cluster
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "ns", self.name, "pod-security.kubernetes.io/enforce=restricted")

    def in_network(self, *command):
        pid, config = (self._cluster / "pid").read_text().strip(), self._cluster / "kubeconfig"
        variables = f"KUBECONFIG={config}", "no_proxy=*", "NO_PROXY=*"
        return ["nsenter", "--net", "--target", pid, "env", *variables, *command]

    def in_background(self, *arguments):
        return daemon(self.in_network("kubectl", "--namespace", self.name, *arguments))

    def run(self, *command, code=0, **options):
        """Runs a program in the cluster's network. A `code` of None takes any."""
        ended = subprocess.run(
            self.in_network(*command),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            **options,
        )
        assert code in (None, ended.returncode), ended.stdout + ended.stderr
        return ended.stdout + (ended.stderr if ended.returncode else "")

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", "--namespace", self.name, *arguments, **options)

    def helm(self, *arguments, **options):
        return self.run("helm", "--namespace", self.name, *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def create(self, kind, name, spec):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "--filename=-", input=json.dumps(manifest))

    def offer_volume(self, claim, folder):
        """Stands in for a provisioner. Like a disk, a `local` volume is subject to fsGroup."""
        Path(folder).mkdir(exist_ok=True)
        node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
        spec = {
            "capacity": {"storage": "20Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": self.name, "name": claim},
            "local": {"path": str(Path(folder).resolve())},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
        }
        self.create("PersistentVolume", f"{self.name}-{claim}", spec)

    def claim_folder(self, claim, folder):
        self.offer_volume(claim, folder)
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        self.create("PersistentVolumeClaim", claim, spec)


class Release:
    """One release of the chart. Its volume is the folder `volume`."""

    def __init__(self, namespace, name, role):
        self.name, self.volume = name, Path(f"{name}-volume")
        self._namespace, self._role = namespace, role
        namespace.offer_volume(name, self.volume)

    def install(self, *flags):
        # The node may have only two cores.
        basics = f"--set=role={self._role},image={IMAGE},resources.requests.cpu=100m"
        self._namespace.helm("install", self.name, CHART, basics, *flags)

    def upgrade(self, *flags):
        """Returns once the pods of the earlier values are gone."""
        before = self._pod_ids()
        self._namespace.helm("upgrade", self.name, CHART, "--reuse-values", *flags)
        until(lambda: not before & self._pod_ids())

    def uninstall(self):
        self._namespace.helm("uninstall", self.name)
        until(lambda: not self.pods())

    def all(self, kind):
        selector = f"--selector=app.kubernetes.io/instance={self.name}"
        return self._namespace.get(kind, selector)["items"]

    def pods(self):
        return sorted(self.all("pods"), key=lambda pod: pod["metadata"]["creationTimestamp"])

    def _pod_ids(self):
        return {pod["metadata"]["uid"] for pod in self.pods()}

    def containers(self):
        return [
            state for pod in self.pods() for state in pod["status"].get("containerStatuses", ())
        ]

    def ready_pod(self):
        """Waits for one, and gives its name."""
        until(lambda: any(container["ready"] for container in self.containers()))
        return self.pods()[-1]["metadata"]["name"]

    def exec(self, *command, code=0):
        return self._namespace.kubectl("exec", self.ready_pod(), "--", *command, code=code)

    def copy_out(self, path, target):
        self._namespace.kubectl("cp", f"{self.ready_pod()}:{path}", target)

    def copy_in(self, file, path):
        self._namespace.kubectl("cp", file, f"{self.ready_pod()}:{path}")

    def delete_pod(self):
        self._namespace.kubectl("delete", "pod", self.ready_pod())

    def log(self):
        """Of its newest pod."""
        names = [pod["metadata"]["name"] for pod in self.pods()]
        return self._namespace.kubectl("logs", names[-1], code=None) if names else ""

    def outcome(self):
        """Waits for its Job to end, and gives `Complete` or `Failed`."""

        def ended():
            (job,) = self.all("jobs")
            conditions = {condition["type"] for condition in job["status"].get("conditions", ())}
            return conditions & {"Complete", "Failed"}

        return until(ended).pop()
