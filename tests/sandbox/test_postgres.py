"""The private Postgres: who may reach it, and what it does after a crash."""

import asyncio
import os
import pwd
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest

from moorage.model.errors import MoorageError
from moorage_sandbox.postgres import Postgres
from moorage_sandbox.programs import cache_dir, program
from tests.sandbox.waiting import eventually, is_gone, owner

OWNER = """
import os, sys
from moorage_sandbox.postgres import Postgres
if len(sys.argv) > 2 and os.geteuid() == 0:
    os.setgroups([])
    os.setgid(int(sys.argv[2]))
    os.setuid(int(sys.argv[2]))
with Postgres(sys.argv[1]) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""


async def _ask(url, query):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


def ask(url, query):
    return asyncio.run(_ask(url, query))


def server_in(directory):
    return psutil.Process(int((directory / "pgdata/postmaster.pid").read_text().split()[0]))


def test_it_is_durable_and_only_on_loopback(postgres):
    assert ask(postgres.url, "SHOW fsync") == "on"
    assert ask(postgres.url, "SHOW listen_addresses") == "127.0.0.1"
    assert ask(postgres.url, "SHOW unix_socket_directories") == ""


def test_a_wrong_password_is_refused(postgres):
    with pytest.raises(asyncpg.InvalidPasswordError):
        ask(postgres.url.replace(urlsplit(postgres.url).password, "wrong"), "SELECT 1")


def test_data_survives_a_restart_in_a_long_private_path_with_spaces(tmp_path):
    directory = tmp_path.joinpath(*["it's a long é name " * 10] * 6)
    tmp_path.chmod(0o700)
    with Postgres(directory) as first:
        server = server_in(directory)
        ask(first.url, "CREATE TABLE kept AS SELECT 7 AS n")
    assert is_gone(server)
    with Postgres(directory) as second:
        assert ask(second.url, "SELECT n FROM kept") == 7
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700
    assert stat.S_IMODE((directory / "postgres.password").stat().st_mode) == 0o600


def test_a_second_owner_is_refused_until_the_first_is_killed_and_then_takes_its_server(tmp_path):
    with owner(OWNER, tmp_path) as (process, url):
        with pytest.raises(MoorageError, match="in use by another Moorage"), Postgres(tmp_path):
            pass
        server = server_in(tmp_path)
        process.kill()
    with Postgres(tmp_path) as heir:
        assert (heir.url, server_in(tmp_path)) == (url, server)
        assert ask(url, "SELECT 1") == 1
    assert is_gone(server)


def test_a_stale_pid_file_neither_blocks_a_start_nor_harms_the_process_it_names(tmp_path):
    with owner(OWNER, tmp_path) as (process, url):
        ask(url, "CREATE TABLE kept AS SELECT 7 AS n")
        server = server_in(tmp_path)
        process.kill()
        server.kill()
    eventually(lambda: is_gone(server))
    pid_file = tmp_path / "pgdata/postmaster.pid"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        pid_file.write_text(pid_file.read_text().replace(str(server.pid), str(bystander.pid), 1))
        with Postgres(tmp_path) as recovered:
            assert ask(recovered.url, "SELECT n FROM kept") == 7
        assert bystander.poll() is None


def test_a_copy_of_a_live_directory_leaves_the_original_server_alone(tmp_path):
    with Postgres(tmp_path / "original") as original:
        subprocess.run(["cp", "-Rp", tmp_path / "original", tmp_path / "copy"], check=True)
        with Postgres(tmp_path / "copy") as copy:
            assert copy.url != original.url
        assert ask(original.url, "SELECT 1") == 1


def test_it_runs_as_an_ordinary_user(monkeypatch):
    program("postgres")
    monkeypatch.setenv("MOORAGE_CACHE_DIR", str(cache_dir()))
    uid = os.geteuid() or pwd.getpwnam("nobody").pw_uid
    # pytest's own directories are closed to other users.
    directory = Path(tempfile.mkdtemp())
    try:
        os.chown(directory, uid, -1)
        with owner(OWNER, directory, uid) as (process, url):
            server = server_in(directory)
            assert psutil.Process(process.pid).uids().effective == uid
            assert ask(url, "SELECT 1") == 1
        assert process.returncode == 0
        assert is_gone(server)
    finally:
        shutil.rmtree(directory)


def test_a_file_is_no_data_directory(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(MoorageError, match="Choose a directory"), Postgres(tmp_path / "file"):
        pass
    assert (tmp_path / "file").read_text() == "mine"
