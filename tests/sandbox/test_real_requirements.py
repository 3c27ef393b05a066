"""What the sandbox says where real nodes cannot run. None of these starts a node."""

import os
from pathlib import Path

import pytest

from moorage.model.errors import MoorageError
from moorage_sandbox.real.cluster import RealCluster
from moorage_sandbox.real.isolation import require_first_process
from moorage_sandbox.real.requirements import check_machine


def test_everything_that_is_missing_is_named_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(MoorageError, match=r"They need root.*unshare on the PATH.*util-linux.*apt-get on the PATH"):
        check_machine(tmp_path)


def test_a_refusal_of_namespaces_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho 'unshare: Operation not permitted' >&2; exit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(MoorageError, match=r"the right to make namespaces.*\(unshare: Operation not permitted\)"):
        check_machine(tmp_path)


def test_a_directory_that_the_nodes_would_hide_is_refused():
    with pytest.raises(MoorageError, match="/var/lib/cluster to be outside /var/lib"):
        check_machine(Path("/var/lib/cluster"))


@pytest.mark.parametrize("size", [{"nodes": 0}, {"nodes": 17}, {"gpus_per_node": 0}])
def test_a_size_out_of_range_is_refused(tmp_path, size):
    with pytest.raises(MoorageError, match="Give 1"):
        RealCluster(tmp_path, **size)


def test_a_node_refuses_to_start_outside_its_namespaces():
    with pytest.raises(SystemExit, match="only in the namespaces"):
        require_first_process()
