"""The sandbox's real nodes: their network, their faults, and what they leave on the machine."""

from pathlib import Path

import psutil
import pytest

from moorage.model.errors import MoorageError
from tests.nodes.pods import create_pod, status_in, status_once
from tests.support.waiting import eventually, is_gone, owner

# A kubelet sets the first six when it starts, and a CNI plugin the last.
SYSCTLS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
    "net/ipv4/ip_forward",
)
USUAL_FOLDERS = ("/etc", "/etc/cni", "/opt", "/run", "/usr/libexec", "/var/lib", "/var/log")
NODE_WORDS = ("cni", "container", "k8s", "kube", "netns", "pods", "runc")
OWNER = """
import sys
from moorage_sandbox.real.cluster import RealCluster
from tests.nodes.pods import create_pod, status_in
with RealCluster(sys.argv[1], nodes=1) as cluster:
    create_pod(cluster, "running", "node-0", gpus=1)
    status_in(cluster, "running", "Running")
    print(cluster.endpoint.port, flush=True)
    sys.stdin.read()
"""


def machine():
    return {
        "sysctls": {name: Path("/proc/sys", name).read_text() for name in SYSCTLS},
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "cgroups": sorted(path for path in Path("/sys/fs/cgroup").glob("**/") if is_of_a_node(str(path))),
        "interfaces": sorted(psutil.net_if_addrs()),
        "routes": Path("/proc/net/route").read_text(),
        "files": sorted(path for top in USUAL_FOLDERS for path in Path(top).glob("*") if is_of_a_node(path.name)),
    }


def is_of_a_node(name):
    return any(word in name for word in NODE_WORDS)


@pytest.mark.parametrize("killed", [False, True], ids=["orderly", "killed"])
def test_the_machine_is_left_as_it_was(tmp_path, killed):
    before = machine()
    with owner(OWNER, tmp_path / "a cluster") as (process, port):
        started = psutil.Process(process.pid).children(recursive=True)
        assert {"etcd", "kubelet", "containerd", "coredns", "sleep"} <= {each.name() for each in started}
        assert machine() == before
        if killed:
            process.kill()
    if killed:
        eventually(lambda: all(map(is_gone, started)))
    assert all(map(is_gone, started))
    assert machine() == before
    assert int(port) not in [each.laddr.port for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 5 << 20


def test_a_killed_node_loses_its_pods_and_can_come_back(real_cluster):
    node = real_cluster.node_names[-1]
    create_pod(real_cluster, "doomed", node, run_s=4321, tolerations=[{"operator": "Exists"}])
    status_in(real_cluster, "doomed", "Running")
    [sleeper] = eventually(
        lambda: [each for each in psutil.Process().children(recursive=True) if command_of(each) == ["sleep", "4321"]]
    )
    real_cluster.kill_node(node)
    assert is_gone(sleeper)
    real_cluster.kubectl("wait", f"node/{node}", "--for=condition=Ready=Unknown", "--timeout=90s")

    real_cluster.restore(node)
    status_in(real_cluster, "doomed", "Failed")
    serve = {"command": ["sh", "-c", "echo hello >/tmp/page; httpd -f -h /tmp"]}
    create_pod(real_cluster, "server", node, main=serve, gpus=2)
    address = status_once(real_cluster, "server", lambda status: status.get("podIP"))["podIP"]
    fetch = {"command": ["sh", "-c", f"until wget -qO- {address}/page 2>/dev/null; do sleep 1; done"]}
    create_pod(real_cluster, "client", real_cluster.node_names[0], main=fetch)
    status_in(real_cluster, "client", "Succeeded")
    assert real_cluster.kubectl("logs", "client") == "hello\n"


def command_of(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_a_fault_must_name_a_node_and_a_gpu_that_exist(real_cluster):
    with pytest.raises(MoorageError, match="no node 'node-9'"):
        real_cluster.kill_node("node-9")
    with pytest.raises(MoorageError, match=r"no GPU 'gpu-2'\. It has gpu-0, gpu-1"):
        real_cluster.fail_gpu("node-0", "gpu-2")
