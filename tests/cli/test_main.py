import socket
import subprocess
import sys
import tomllib

import pytest

from tests.support.commands import ANY_PORTS, ROOT, refusal, succeed


@pytest.fixture
def closed_address():
    """Held by this test, and not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_starting_the_command_loads_no_heavy_library():
    script = "import sys; from moorage_cli.main import *; app_with(COMMANDS); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"ortools", "kubernetes", "grpc", "aiohttp", "asyncpg"} & set(loaded.stdout.split())


def test_the_version_is_that_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert succeed("--version") == f"moorage {project['version']}\n"


def test_an_unreachable_server_is_one_line_that_names_it(closed_address):
    assert closed_address in refusal("get", "workloads", code=1, MOORAGE_SERVER=closed_address)


def test_an_unknown_kind_lists_the_known_ones(closed_address):
    assert "workloads, nodes" in refusal("get", "pods", "--server", closed_address)


# Each has a second fault that is found later, so that nothing would listen even if the refusal were missing.
@pytest.mark.parametrize(
    "command",
    [
        "up --listen=0.0.0.0:0",
        "up --http=0.0.0.0:0",
        "serve placement --listen=0.0.0.0:0 --http=portless",
        "serve k8s --http=0.0.0.0:0 --kubeconfig=missing",
    ],
)
def test_a_service_refuses_to_listen_beyond_loopback(command):
    assert "--insecure" in refusal(*command.split())


def test_up_needs_somewhere_for_the_ledger():
    assert "--data" in refusal("up", *ANY_PORTS)


@pytest.mark.parametrize("url", ["prometheus:9090", "http://user:secret@127.0.0.1:port", "http://127.0.0.1:1"])
def test_prometheus_needs_a_url_and_a_cluster(url):
    message = refusal("up", *ANY_PORTS, "--prometheus", url)
    assert "--prometheus" in message
    assert ("--kubeconfig" in message) == url.endswith(":1")
    assert "secret" not in message


@pytest.mark.parametrize("text", ["90", "0", "5m", "-1d"])
def test_a_retention_that_looks_like_a_slip_is_refused_before_anything_starts(text, tmp_path):
    assert "--keep-history" in refusal("up", *ANY_PORTS, "--data", tmp_path / "data", f"--keep-history={text}")
    assert not list(tmp_path.iterdir())


def test_a_missing_kubeconfig_is_refused_before_anything_starts(tmp_path):
    missing = tmp_path / "kubeconfig"
    assert str(missing) in refusal("up", *ANY_PORTS, "--data", tmp_path / "data", "--kubeconfig", missing)
    assert str(missing) in refusal("install", "--kubeconfig", missing)
    assert not list(tmp_path.iterdir())


def test_an_unreadable_kubeconfig_is_refused_before_the_ready_line(tmp_path, database_url, closed_address):
    broken = tmp_path / "kubeconfig"
    broken.write_text("clusters: [")
    assert str(broken) in refusal("up", *ANY_PORTS, "--kubeconfig", broken, MOORAGE_DATABASE_URL=database_url)
    adapter = ("serve", "k8s", "--http=127.0.0.1:0", "--admission", closed_address)
    assert str(broken) in refusal(*adapter, "--kubeconfig", broken)


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_taken_port_is_one_line(flag, database_url):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = ("serve", "ledger", *ANY_PORTS, flag, address)
        assert f"cannot listen on {address}" in refusal(*command, code=1, MOORAGE_DATABASE_URL=database_url)
