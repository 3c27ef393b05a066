"""The stand-in for JobSet's controller does what the adapter's tests count on."""

import asyncio

import pytest

from moorage_sandbox.nodes import gke_nodes
from tests.k8s.jobset_controller import PREFIX, jobset_controller
from tests.support.k8s_objects import apply, get, job, jobset, patch

pytestmark = pytest.mark.slow


def pinned(**options):
    manifest = job(pods=1, gpus=1, run_s=0.1, **options)
    manifest["spec"]["template"]["spec"]["nodeName"] = "b0-s0-h0-n0"
    return manifest


async def test_a_jobset_is_resumed_in_order_and_completes_or_restarts_and_fails(control_plane):
    def story():
        control_plane.add_nodes(gke_nodes(1, 1, 1))
        order = {"startupPolicyOrder": "InOrder"}
        good = jobset("good", {"leader": (1, pinned()), "workers": (2, pinned())}, suspend=True, startupPolicy=order)
        bad = jobset("bad", {"workers": (1, pinned(exit_code=1))}, failurePolicy={"maxRestarts": 1})
        apply(control_plane, good, bad)
        control_plane.kubectl("wait", "jobset/good", "--for=condition=Suspended")
        patch(control_plane, "jobset", "good", {"spec": {"suspend": False}})
        control_plane.kubectl("wait", "jobset/good", "--for=condition=Completed")
        control_plane.kubectl("wait", "jobset/bad", "--for=condition=Failed")

    async with jobset_controller(control_plane):
        await asyncio.to_thread(story)
    pods = get(control_plane, "pods", "-l", f"{PREFIX}jobset-name=good")["items"]
    assert [pod["metadata"]["labels"][f"{PREFIX}job-global-index"] for pod in pods] == ["0", "1", "2"]
    assert get(control_plane, "jobset", "bad")["status"]["restarts"] == 1
