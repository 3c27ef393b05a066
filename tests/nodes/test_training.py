"""examples/training under Moorage, through every kind of interruption."""

import json
import re

import pytest
import yaml

from tests.nodes.scheduling import TRAINING, moorage_on, recording_pods
from tests.support.job_manifests import RANK, create, pods_of
from tests.support.waiting import eventually

PATIENCE_S = 240


class Training:
    """One run of the example. Only the pause in each step is changed, which the result does not depend on."""

    def __init__(self, cluster, client, volume, step_seconds):
        self._cluster, self._client = cluster, client
        self._folder = volume / "train"
        manifests = list(yaml.safe_load_all(cluster.kubectl("kustomize", TRAINING)))
        [job] = [each for each in manifests if each["kind"] == "Job"]
        [pause] = [e for e in job["spec"]["template"]["spec"]["containers"][0]["env"] if e["name"] == "STEP_SECONDS"]
        pause["value"] = str(step_seconds)
        cluster.kubectl("apply", "-f-", stdin=yaml.safe_dump_all(manifests))

    def log(self, rank=0):
        path = self._folder / f"rank-{rank}.log"
        return path.read_text() if path.exists() else ""

    def starts(self):
        return [int(step) for step in re.findall(r"starts from step (\d+)", self.log())]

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
        self._folder.rename(self._folder.with_name("earlier"))

    def _conditions(self):
        job = json.loads(self._cluster.read("/apis/batch/v1/namespaces/default/jobs/train"))
        return {each["type"] for each in job["status"].get("conditions", ()) if each["status"] == "True"}


@pytest.mark.timeout(900)
def test_training_ends_with_the_same_result_after_two_preemptions_a_lost_node_and_a_failed_gpu(real_cluster, tmp_path):
    cluster, volume = real_cluster, real_cluster.add_shared_volume("checkpoints")
    with moorage_on(cluster, tmp_path) as (_, client), recording_pods(cluster, tmp_path / "pods.json") as record:
        undisturbed = Training(cluster, client, volume, step_seconds=0)
        expected = undisturbed.result()
        assert (undisturbed.starts(), expected["step"]) == ([0], 500)
        undisturbed.remove()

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
