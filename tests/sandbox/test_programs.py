"""Installing programs on first use."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from moorage.model.errors import MoorageError
from moorage_sandbox.programs import cache_dir, program


def test_parallel_installs_replace_an_interrupted_one(tmp_path, monkeypatch):
    prefix = tmp_path / "a cache" / program("grpcurl").parents[1].name
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin/grpcurl").write_text("half a download")
    for downloads in ("repodata", "packages"):
        (prefix.parent / downloads).symlink_to(cache_dir() / downloads)
    monkeypatch.setenv("MOORAGE_CACHE_DIR", str(prefix.parent))
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(program, ["grpcurl"] * 2)) == {prefix / "bin/grpcurl"}
    assert subprocess.run([prefix / "bin/grpcurl", "-version"], capture_output=True).returncode == 0
    assert [path.parent for path in prefix.parent.glob("*/bin")] == [prefix]


def test_a_failed_install_is_one_line_that_says_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOORAGE_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.raises(MoorageError, match=r"\ACannot install etcd.*Not a directory.*MOORAGE_CACHE_DIR.*\Z"):
        program("etcd")


def test_an_unknown_program_is_named():
    with pytest.raises(MoorageError, match="no program 'minikube'"):
        program("minikube")
