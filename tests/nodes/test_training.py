"""examples/training under Moorage, through every kind of interruption."""

import json
import re
import shutil

import pytest
import yaml

from tests.nodes.scheduling import TRAINING, moorage_on, recording_pods
from tests.support.job_manifests import RANK, create, pods_of
from tests.support.k8s_objects import get
from tests.support.scene import named
from tests.support.waiting import eventually

PATIENCE_S = 240


class Training:
    """One run of the example. Only the pause in each step is changed, which the result does not depend on."""

    def __init__(self, cluster, client, volume, step_seconds, example=TRAINING):
        self._cluster, self._client = cluster, client
        self._folder = volume / "train"
        manifests = list(yaml.safe_load_all(cluster.kubectl("kustomize", example)))
        [job] = [each for each in manifests if each["kind"] == "Job"]
        [pause] = [e for e in job["spec"]["template"]["spec"]["containers"][0]["env"] if e["name"] == "STEP_SECONDS"]
        pause["value"] = str(step_seconds)
        cluster.kubectl("apply", "-f-", stdin=yaml.safe_dump_all(manifests))

    def log(self, rank=0):
        path = self._folder / f"rank-{rank}.log"
        return path.read_text() if path.exists() else ""

    def starts(self):
        return [int(step) for step in re.findall(r"starts from step (\d+)", self.log())]

    def sizes(self):
        return [int(size) for size in re.findall(r"trains on (\d) of", self.log())]

    def wait_for(self, condition):
        def check():
            assert "Failed" not in self._conditions(), self.log()
            return condition()

        eventually(check, PATIENCE_S)

    def wait_for_progress(self):
        """Until the ranks have all started again, and have done work that no checkpoint holds."""
        earlier = len(self.log())
        self.wait_for(
            lambda: re.search(r"starts from.*\n(.*\n)*.*step \d*(25|50|75), loss.*\n\Z", self.log()[earlier:])
        )
        self.wait_for(lambda: self._client.workload(name="train").status.state.name == "RUNNING")

    def pod(self, rank):
        pods = [each for each in pods_of(self._cluster, "train") if each["metadata"]["annotations"][RANK] == str(rank)]
        [running] = [each for each in pods if each["status"]["phase"] == "Running"]
        return running

    def result(self):
        self.wait_for(lambda: "Complete" in self._conditions())
        assert len({self.log(rank).split()[-1] for rank in range(4)}) == 1
        return json.loads((self._folder / "checkpoint.json").read_text())

    def remove(self):
        self._cluster.kubectl("delete", "job", "train", "--cascade=foreground")
        shutil.rmtree(self._folder)

    def _conditions(self):
        job = json.loads(self._cluster.read("/apis/batch/v1/namespaces/default/jobs/train"))
        return {each["type"] for each in job["status"].get("conditions", ()) if each["status"] == "True"}


@pytest.fixture(scope="module")
def lab(real_cluster, tmp_path_factory):
    """A client, the volume, and the result of a run that nothing disturbs."""
    volume = real_cluster.add_shared_volume("checkpoints")
    with moorage_on(real_cluster, tmp_path_factory.mktemp("moorage")) as (_, client):
        undisturbed = Training(real_cluster, client, volume, step_seconds=0)
        expected = undisturbed.result()
        assert (undisturbed.starts(), expected["step"]) == ([0], 500)
        undisturbed.remove()
        yield client, volume, expected


@pytest.mark.timeout(600)
def test_elastic_training_shrinks_for_urgent_work_grows_again_and_ends_with_the_same_result(
    real_cluster, lab, tmp_path
):
    cluster, (client, volume, expected) = real_cluster, lab
    settings = named("moorage.dev/v1alpha1", "Settings", "default", spec={"resizeInterval": "5s"})
    cluster.kubectl("apply", "-f-", stdin=json.dumps(settings))
    with recording_pods(cluster, tmp_path / "pods.json") as record:
        run = Training(cluster, client, volume, step_seconds=0.08, example=TRAINING.with_name("elastic"))
        run.wait_for(lambda: run.sizes()[-1:] == [4])
        leader = run.pod(rank=0)["metadata"]["uid"]
        create(cluster, yaml.safe_load((TRAINING / "urgent.yaml").read_text()))
        run.wait_for(lambda: run.sizes()[-1] == 2)
        run.wait_for(lambda: run.sizes()[-1] == 4)
        assert run.pod(rank=0)["metadata"]["uid"] == leader
        assert run.result() == expected
        assert record.rejections() == {}
    status = client.workload(name="train").status
    assert (status.attempt, status.preemptions) == (1, 0)
    assert not get(cluster, "job", "train")["status"].get("failed")
    assert "notice to leave at" in run.log()
    run.remove()


@pytest.mark.timeout(900)
def test_training_ends_with_the_same_result_after_two_preemptions_a_lost_node_and_a_failed_gpu(
    real_cluster, lab, tmp_path
):
    cluster, (client, volume, expected) = real_cluster, lab
    with recording_pods(cluster, tmp_path / "pods.json") as record:
        run = Training(cluster, client, volume, step_seconds=0.12)
        for _ in range(2):
            run.wait_for_progress()
            create(cluster, yaml.safe_load((TRAINING / "urgent.yaml").read_text()))
        run.wait_for_progress()
        preempted_log = run.log()

        cluster.kill_node(run.pod(rank=0)["spec"]["nodeName"])
        run.wait_for_progress()

        victim = run.pod(rank=3)
        held = cluster.kubectl("exec", victim["metadata"]["name"], "--", "sh", "-c", "echo $PRETEND_GPUS")
        cluster.fail_gpu(victim["spec"]["nodeName"], re.search(r"gpu-\d+", held)[0])

        assert run.result() == expected
        assert client.workload(name="train").status.preemptions == 2
        assert record.rejections() == {}

    assert len(set(re.findall(r"notice to leave at (\S+)\)", preempted_log))) == 2
    saved_at_sigterm = [int(step) for step in re.findall(r"saved step (\d+) \(SIGTERM", preempted_log)]
    assert set(run.starts()[1:3]) <= set(saved_at_sigterm), "a preemption loses no step"
    assert "GPU error" in run.log(rank=3)
    assert len(run.starts()) >= 5
