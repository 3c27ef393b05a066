"""What someone who knows kubectl would type."""

import json
import signal
import subprocess
import urllib.error
import urllib.request

import pytest
import yaml

from tests.support.commands import GKE, MOORAGE, background, environment, moorage, refusal, succeed

pytestmark = pytest.mark.slow

QUEUE = "apiVersion: moorage.dev/v1alpha1\nkind: Queue\nmetadata: {{name: {}}}\n"


@pytest.fixture
def env(up):
    return {"MOORAGE_SERVER": up.grpc}


def test_a_quick_gang_is_placed_described_watched_and_deleted(up, env, tmp_path):
    flags = "-q training --pods 3 --gpus 8 --cpu 4 --require subblock --time-limit 1h --wait -ojson"
    [placed] = json.loads(succeed("submit", "quick", *flags.split(), **env))["workloads"]
    assert (placed["state"], placed["gpus"], len(set(placed["nodes"]))) == ("ADMITTED", 24, 3)
    assert yaml.safe_load(succeed("get", "wl/default/quick", "-oyaml", **env)) == {"workloads": [placed]}
    assert placed["uid"] in succeed("get", "wl", "-A", "--state=admitted", "-owide", **env)
    assert "has not finished" in refusal("submit", "quick", "-q", "training", **env)
    described = succeed("describe", "workload", "quick", **env)
    assert all(text in described for text in ("3 x main: 4 cpu, 8 nvidia.com/gpu", "SUBMITTED", placed["nodes"][0]))
    for thing in (f"node/{placed['nodes'][0]}", "ClusterQueue/gpu-fleet"):
        assert " quick " in succeed("describe", thing, **env)

    with background(tmp_path / "log", "get", "workloads", "--state=admitted", "--watch", "-ojson", **env) as watch:
        assert json.loads(watch.read_until("quick"))["state"] == "ADMITTED"
        assert "nothing" in refusal("delete", "workload", "quick", "nothing", code=1, **env)
        assert (
            succeed("delete", "wl/nothing", "wl/quick", "--ignore-not-found", **env)
            == "Workload/default/quick deleted\n"
        )
        assert json.loads(watch.read_until("quick"))["state"] == "CANCELLED"
        watch.process.send_signal(signal.SIGINT)
        assert (watch.process.wait(), watch.log.read_text()) == (130, "")


def test_waiting_for_what_can_never_start_fails_at_once(env):
    done = moorage("submit", "huge", "-q", "training", "--gpus=9", "--wait", **env)
    assert (done.returncode, "NEVER_FITS" in done.stdout) == (1, True)


@pytest.mark.parametrize("flag", ["--cpu=lots", "--require=rack", "--select=nokey"])
def test_a_wrong_value_is_refused_by_its_flag(env, flag):
    assert refusal("submit", "bad", "-q", "training", flag, **env).startswith(flag.partition("=")[0])


def test_a_folder_tree_is_applied_watched_and_deleted_by_its_files(up, env, tmp_path):
    for name in ("top", "below/deep", ".git/hidden"):
        (path := tmp_path / "tree" / f"{name}.yaml").parent.mkdir(exist_ok=True)
        path.write_text(QUEUE.format(path.stem))

    def native():
        return [each["name"] for each in up.get("queues") if each["name"].startswith("Queue/")]

    with background(tmp_path / "log", "get", "q", "-w", **env) as watch:
        watch.read_until("LocalQueue")
        succeed("apply", "-Rf", tmp_path / "tree", **env)
        assert "NAME" not in watch.read_until("Queue/top")
    assert "would be deleted" in succeed("delete", "-Rf", tmp_path / "tree", "--dry-run", **env)
    assert native() == ["Queue/deep", "Queue/top"]
    succeed("delete", "-f", "-", stdin=QUEUE.format("top"), **env)
    succeed("delete", "queue/deep", **env)
    assert native() == []
    assert "Queue/deep" in refusal("delete", "-Rf", tmp_path / "tree", code=1, **env)
    flavor = "apiVersion: kueue.x-k8s.io/v1beta2\nkind: ResourceFlavor\nmetadata: {name: none}"
    assert succeed("delete", "-f-", stdin=flavor, **env) == "ResourceFlavor/none was not there\n"
    assert "generateName" in refusal("delete", "-f", GKE / "jobs", "--ignore-not-found", **env)


def test_deleting_a_queue_warns_of_its_work_unless_another_queue_has_taken_its_name(env):
    succeed("apply", "-f-", stdin=QUEUE.format("before"), **env)
    succeed("submit", "stays", "-q", "before", **env)
    assert "still has 1 workload" in moorage("delete", "queue/before", "--dry-run", **env).stderr
    succeed("apply", "-f-", stdin=QUEUE.format("after") + "spec: {formerNames: [before]}", **env)
    assert moorage("delete", "queue/before", **env).stderr == ""
    succeed("delete", "wl/stays", **env)
    succeed("delete", "queue/after", **env)


def test_bash_completes_commands_and_the_servers_names(env):
    script = f"""source <({MOORAGE} completion bash)
        try() {{ COMP_WORDS=(moorage "$@"); COMP_CWORD=$#; _moorage_completion {MOORAGE}; echo "${{COMPREPLY[*]}}"; }}
        try desc; try describe queue gpu; MOORAGE_SERVER=127.0.0.1:0 try explain a"""
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment(**env))
    assert (done.stdout, done.stderr) == ("describe\ngpu-fleet\n\n", "")


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "rebound.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "multipart/form-data"}, 400),
        ({"Content-Type": "application/x-www-form-urlencoded; charset=zz"}, 400),
        ({}, 404),
    ],
)
def test_an_open_console_refuses_another_sites_name_or_form_and_one_that_is_broken(up, headers, code):
    request = urllib.request.Request(f"{up.http}/shares", b"queue=none", headers)
    with pytest.raises(urllib.error.HTTPError) as refused:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
    assert refused.value.code == code
