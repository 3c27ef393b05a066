"""`moorage place`, as a user runs it."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from moorage.model.fleet import BLOCK, GPU, SUBBLOCK
from tests.support.commands import ANY_PORTS, ROOT, background, moorage, refusal, succeed

EXAMPLE = ROOT / "examples" / "place"
NODES = f"--nodes={EXAMPLE / 'nodes.csv'}"
JOB = f"--filename={EXAMPLE / 'job.yaml'}"
RUNNING = f"--running={EXAMPLE / 'running.csv'}"
K = "kueue.x-k8s.io/"


def placed(*args):
    return json.loads(succeed("place", *args, "-o", "json"))


def written(folder, name, text):
    (folder / name).write_text(text if isinstance(text, str) else yaml.safe_dump_all(text))
    return str(folder / name)


def job(folder, pods, level):
    text = (EXAMPLE / "job.yaml").read_text().replace(": 2\n", f": {pods}\n").replace(SUBBLOCK, level)
    return written(folder, "job.yaml", text)


def pod(name, gpus, labels=None, annotations=None, **spec):
    container = {"name": "main", "image": "busybox", "resources": {"limits": {GPU: gpus, "cpu": 1}}}
    metadata = {"name": name, "labels": labels or {}, "annotations": annotations or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container], **spec}}


def test_a_gang_gets_one_node_per_rank(tmp_path):
    answer = placed("--nodes=600", "-f", job(tmp_path, 64, BLOCK))
    assert (answer["placed"], answer["optimal"], answer["victims"]) == (True, True, [])
    assert answer["nodes"] == [f"node-{number}" for number in range(512, 576)]


def test_a_gang_that_cannot_fit_is_explained(tmp_path):
    done = moorage("place", NODES, "-f", job(tmp_path, 5, SUBBLOCK), "-o", "json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["placed"], answer["nodes"]) == (1, False, [])
    assert (answer["cause"], answer["largest_gang"], answer["closest_domain"]) == ("NEVER_FITS", 4, ["b1", "s1"])


def test_the_result_is_drawn_by_domain():
    lines = succeed("place", NODES, JOB, RUNNING, "--evict=any").splitlines()
    assert lines[3].split() == ["b1", "s2", "0-1", "n6", "n7", "########", "########", "oooooooo", "oooo...."]
    assert [line.split()[:3] for line in lines[-2:]] == [["eval", "0", "0.40"], ["sweep-1", "0", "0.67"]]


def test_equal_priority_is_not_evicted_unless_asked():
    done = moorage("place", NODES, JOB, RUNNING)
    assert done.returncode == 1
    assert "--evict any" in done.stdout


def test_defragmentation_names_the_new_places():
    victims = placed(NODES, JOB, RUNNING, "--evict=any", "--defragment")["victims"]
    assert {victim["name"]: victim["moved_to"] for victim in victims} == {"eval": ["n8"], "sweep-1": ["n4"]}


def test_running_pods_of_lower_priority_are_victims(tmp_path):
    pods = [pod(f"p{n}", 8, nodeName=f"n{n}", priority=-1 if n in (1, 6, 7) else 0) for n in range(1, 9)]
    answer = placed(NODES, JOB, "-f", written(tmp_path, "pods.yaml", pods))
    assert [victim["name"] for victim in answer["victims"]] == ["Pod/default/p6", "Pod/default/p7"]


@pytest.mark.parametrize("leader", [0, 1, 2])
def test_a_leader_without_a_gpu_may_have_any_rank(tmp_path, leader):
    annotations = {f"{K}pod-group-total-count": "3", f"{K}podset-required-topology": BLOCK}
    members = [
        pod(
            f"p{index}",
            8 * (index != leader),
            {f"{K}pod-group-name": "g", f"{K}pod-group-pod-index": str(index)},
            annotations,
        )
        for index in range(3)
    ]
    nodes = placed(NODES, "-f", written(tmp_path, "group.yaml", members))["nodes"]
    assert nodes.pop(leader) in ("n1", "n2")
    assert nodes == ["n1", "n2"]


def test_a_running_table_from_a_spreadsheet_reads_the_same(tmp_path):
    clean = (EXAMPLE / "running.csv").read_text()
    saved = "\ufeffRunning jobs;;\n\n" + clean.replace(",", ";").replace("name;nodes", "Name;NODES").replace(
        "subb", "Subb"
    )
    mangled = placed(NODES, JOB, "--evict=any", "--running", written(tmp_path, "running.csv", saved))
    assert mangled == placed(NODES, JOB, "--evict=any", RUNNING)


def test_bad_input_is_one_line(tmp_path):
    assert 'job.yaml:13: Job "urgent"' in refusal("place", NODES, "-f", job(tmp_path, 2, "rack"))
    assert "2 workloads" in refusal("place", NODES, JOB, "-f", written(tmp_path, "pod.yaml", [pod("other", 1)]))
    assert "limit" in refusal("place", "--nodes=99999999", JOB)
    table = written(tmp_path, "running.csv", "name,nodes,gpus_per_pod\na,n1,many\n")
    assert "running.csv:2: gpus_per_pod" in refusal("place", NODES, JOB, "--running", table)


@pytest.mark.slow
def test_the_example_client_needs_only_the_placement_service(tmp_path):
    with background(tmp_path / "placement.log", "serve", "placement", *ANY_PORTS) as service:
        command = [sys.executable, EXAMPLE / "client.py", service.ready().grpc]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["nodes: n5 n6 n7", "evict: a b", "optimal: True"]


def test_a_running_table_without_rows_means_that_nothing_runs(tmp_path):
    table = written(tmp_path, "running.csv", "name,nodes,gpus_per_pod\n")
    assert placed(NODES, JOB, "--running", table) == placed(NODES, JOB)


@pytest.mark.parametrize(
    ("row", "column"), [("a\x07,n1,8", "name"), (f"{'a' * 5000},n1,8", "name"), ("a,n\x07,8", "nodes")], ids=range(3)
)
def test_a_bad_name_in_a_running_table_has_its_line(tmp_path, row, column):
    table = written(tmp_path, "running.csv", f"name,nodes,gpus_per_pod\nfine,n2,8\n{row}\n")
    assert f"running.csv:3: {column}: " in refusal("place", NODES, JOB, "--running", table)


def test_more_gpus_running_than_a_node_has_is_a_warning(tmp_path):
    table = written(tmp_path, "running.csv", "name,nodes,gpus_per_pod\na,n1,8\nb,n2 n2,8\n")
    done = moorage("place", NODES, JOB, "--running", table)
    [warning] = done.stderr.splitlines()
    assert done.returncode == 0
    assert "16 GPUs on n2, which has 8." in warning


def test_objects_beside_the_workload_and_its_volumes_are_passed_over(tmp_path):
    manifests = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "program"}},
        *yaml.safe_load_all((ROOT / "examples" / "training" / "job.yaml").read_text()),
    ]
    assert len(placed(NODES, "-f", written(tmp_path, "all.yaml", manifests))["nodes"]) == 4


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "CronJob"])
def test_kinds_that_make_pods_are_placed(tmp_path, kind):
    template = {"spec": pod("main", 8)["spec"]}
    scheduled = {"schedule": "@daily", "jobTemplate": {"spec": {"parallelism": 2, "template": template}}}
    version, spec = ("batch/v1", scheduled) if kind == "CronJob" else ("apps/v1", {"replicas": 2, "template": template})
    manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": "work"}, "spec": spec}
    assert len(placed(NODES, "-f", written(tmp_path, "work.yaml", [manifest]))["nodes"]) == 2


def test_a_misspelt_accelerator_gets_a_hint(tmp_path):
    text = (EXAMPLE / "job.yaml").read_text().replace(GPU, f"{GPU}s")
    assert re.search(rf"{GPU}\b[^s\]]", moorage("place", NODES, "-f", written(tmp_path, "job.yaml", text)).stderr)


def test_one_hostname_can_be_required_of_nodes_with_no_topology_labels(tmp_path):
    nodes = written(tmp_path, "nodes.csv", "name,gpus\nsmall,8\nlarge,16\n")
    assert placed("--nodes", nodes, "-f", job(tmp_path, 2, "kubernetes.io/hostname"))["nodes"] == ["large", "large"]
