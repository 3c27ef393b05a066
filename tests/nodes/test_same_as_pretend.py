"""Each case runs on a real kubelet and on a pretend one, and the statuses that they write must agree."""

import json
from itertools import count

import pytest

from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.real.cluster import RealCluster
from tests.nodes.pods import GPU, PODS, container, create_pod, status_in, status_once
from tests.support.waiting import eventually

NODE = "node-0"
KEEP = ["example.com/keep"]
NUMBERS = count()


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubelets")
    with RealCluster(folder / "real", nodes=1) as real, ControlPlane(folder / "pretend") as pretend:
        node = json.loads(real.read(f"/api/v1/nodes/{NODE}"))
        pretend.add_nodes([node | {"metadata": {"name": NODE, "labels": node["metadata"]["labels"]}}])
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "absent"}}
        for cluster in (real, pretend):
            cluster.kubectl("create", "-f-", stdin=json.dumps(runtime | {"handler": "absent"}))
        yield real, pretend


class Scene:
    """Runs pods on one kubelet, and keeps what is comparable of the statuses that a case waits for."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.is_real = isinstance(cluster, RealCluster)
        self.seen = []
        self.pods = []

    def start(self, **options):
        self.pods.append(f"pod-{next(NUMBERS)}")
        create_pod(self.cluster, self.pods[-1], NODE, KEEP, **options)
        return self.pods[-1]

    def see(self, name, condition):
        self.seen.append(comparable(status_once(self.cluster, name, condition)))

    def see_phase(self, name, phase):
        self.see(name, lambda status: status["phase"] == phase)

    def delete(self, name):
        self.cluster.kubectl("delete", "pod", name, "--wait=false")

    def see_deleted(self, name):
        """The kubelet's last act is to delete the pod with no grace period."""
        self.delete(name)
        self.wait_for_kubelet(name)
        self.see(name, bool)

    def wait_for_kubelet(self, name):
        eventually(
            lambda: json.loads(self.cluster.read(f"{PODS}/{name}"))["metadata"]["deletionGracePeriodSeconds"] == 0
        )

    def set_healthy_gpus(self, healthy):
        if self.is_real:
            self.cluster.restore(NODE)
            for number in range(healthy, 2):
                self.cluster.fail_gpu(NODE, f"gpu-{number}")
        else:
            patch = json.dumps({"status": {"allocatable": {GPU: str(healthy)}}})
            self.cluster.kubectl("patch", "node", NODE, "--subresource=status", "-p", patch)
        path = f"/api/v1/nodes/{NODE}"
        eventually(lambda: json.loads(self.cluster.read(path))["status"]["allocatable"][GPU] == str(healthy))

    def clear(self):
        self.cluster.kubectl("delete", "pod", *self.pods, "--wait=false", "--grace-period=1")
        for name in self.pods:
            status_once(self.cluster, name, lambda status: status["phase"] in ("Succeeded", "Failed"))


def comparable(status):
    def state(value):
        return {
            kind: (details.get("reason"), details.get("exitCode"), bool(details.get("finishedAt")))
            for kind, details in value.items()
        }

    def containers(key):
        return [
            (each["name"], state(each["state"]), each["ready"], each["started"], each["restartCount"] > 0)
            for each in status.get(key, ())
        ]

    return {key: status.get(key) for key in ("phase", "reason", "message")} | {
        "has startTime": "startTime" in status,
        "conditions": {each["type"]: (each["status"], each.get("reason")) for each in status.get("conditions", ())},
        "containers": containers("containerStatuses"),
        "init containers": containers("initContainerStatuses"),
    }


def first_state(status, key="containerStatuses"):
    return status.get(key, [{}])[0].get("state", {})


def waits_as(reason):
    return lambda status: first_state(status).get("waiting", {}).get("reason") == reason


def succeeds_or_fails(scene):
    good, bad = scene.start(run_s=0), scene.start(run_s=0, exit_code=3)
    scene.see_phase(good, "Succeeded")
    scene.see_phase(bad, "Failed")


def is_deleted_while_it_runs(scene):
    prompt, stubborn = scene.start(gpus=1), scene.start(stop_s=600, terminationGracePeriodSeconds=2)
    for pod in (prompt, stubborn):
        scene.see_phase(pod, "Running")
        scene.see_deleted(pod)


def is_rejected(scene):
    port = {"ports": [{"containerPort": 80, "hostPort": 80}]}
    scene.see_phase(scene.start(main=port), "Running")
    too_large = {"resources": {"requests": {"cpu": "4096"}}}
    too_large_twice = {"resources": {"limits": {"cpu": "4096", GPU: 3}}}
    for options in ({"main": port}, {"main": too_large}, {"main": too_large_twice}, {"nodeSelector": {"a": "b"}}):
        scene.see_phase(scene.start(**options), "Failed")


def is_deleted_after_its_rejection(scene):
    pod = scene.start(gpus=3)
    scene.see_phase(pod, "Failed")
    scene.delete(pod)
    # A real kubelet may first write that the container is being created.
    scene.see(pod, lambda status: "terminated" in first_state(status))


def asks_for_a_resource_that_the_node_does_not_list(scene):
    scene.see_phase(scene.start(main={"resources": {"limits": {"example.com/other": 1}}}), "Running")


def asks_for_unhealthy_gpus(scene):
    for healthy in (1, 0):
        scene.set_healthy_gpus(healthy)
        scene.see_phase(scene.start(gpus=healthy + 1), "Failed")
    scene.set_healthy_gpus(2)


def holds_its_gpus_until_it_has_exited(scene):
    # A container's first process ignores a SIGTERM that it has no handler for.
    exits_when_told = {"command": ["sh", "-c", "until [ -e /tmp/exit ]; do sleep 0.2; done; sleep 1; exit 143"]}
    slow = scene.start(gpus=2, stop_s=600, terminationGracePeriodSeconds=600, main=exits_when_told)
    scene.see_phase(slow, "Running")
    scene.delete(slow)
    scene.see_phase(scene.start(gpus=1), "Failed")
    if scene.is_real:
        scene.cluster.kubectl("exec", slow, "--", "touch", "/tmp/exit")
    else:
        scene.cluster.kubectl("annotate", "--overwrite", "pod", slow, "sandbox.moorage.dev/stop-seconds=0")
    scene.see_phase(slow, "Failed")
    scene.see_phase(scene.start(gpus=2), "Running")


def has_no_image(scene):
    main = {"image": "absent", "imagePullPolicy": "Never"}
    pod = scene.start(main=main, pretend={"start-error": "ErrImageNeverPull"})
    scene.see(pod, waits_as("ErrImageNeverPull"))
    scene.see_deleted(pod)


def gets_no_sandbox(scene):
    pod = scene.start(runtimeClassName="absent", pretend={"start-seconds": 3600})
    scene.see(pod, waits_as("ContainerCreating"))
    scene.see_deleted(pod)


def runs_an_init_container(scene):
    pod = scene.start(initContainers=[container("first"), container("second")], pretend={"init-seconds": 3600})
    scene.see(pod, lambda status: "running" in first_state(status, "initContainerStatuses"))
    scene.see_deleted(pod)


def has_an_init_container_and_a_sidecar(scene):
    pod = scene.start(initContainers=[container("first", run_s=0), container("sidecar", restartPolicy="Always")])
    scene.see_phase(pod, "Running")
    scene.see_deleted(pod)


def restarts_by_its_policy(scene):
    done = scene.start(run_s=0, restartPolicy="OnFailure")
    looping = [
        scene.start(run_s=0, exit_code=3, restartPolicy="OnFailure"),
        scene.start(run_s=0, restartPolicy="Always"),
    ]
    scene.see_phase(done, "Succeeded")
    for pod in looping:
        status_once(scene.cluster, pod, lambda status: status.get("containerStatuses", [{}])[0].get("restartCount"))
        scene.see(pod, waits_as("CrashLoopBackOff"))


def passes_its_deadline(scene):
    pod = scene.start()
    status_in(scene.cluster, pod, "Running")
    scene.cluster.kubectl("patch", "pod", pod, "-p", json.dumps({"spec": {"activeDeadlineSeconds": 1}}))
    scene.see_phase(pod, "Failed")


CASES = [
    succeeds_or_fails,
    is_deleted_while_it_runs,
    is_rejected,
    is_deleted_after_its_rejection,
    asks_for_a_resource_that_the_node_does_not_list,
    asks_for_unhealthy_gpus,
    holds_its_gpus_until_it_has_exited,
    has_no_image,
    gets_no_sandbox,
    runs_an_init_container,
    has_an_init_container_and_a_sidecar,
    restarts_by_its_policy,
    passes_its_deadline,
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_both_kubelets_say_the_same_of_a_pod_that(case, clusters):
    real, pretend = scenes = [Scene(cluster) for cluster in clusters]
    for scene in scenes:
        try:
            case(scene)
        finally:
            scene.clear()
    assert real.seen
    assert pretend.seen == real.seen
