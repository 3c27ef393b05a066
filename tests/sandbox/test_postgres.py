"""The private Postgres: who may reach it, and what it does after a crash."""

import asyncio
import os
import pwd
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest

from moorage.model.errors import MoorageError
from moorage_sandbox.postgres import Postgres
from moorage_sandbox.programs import cache_dir, program
from tests.support.commands import moorage, moorage_up
from tests.support.waiting import eventually, is_gone, owner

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


def test_a_copy_that_does_not_keep_its_owner_opens(tmp_path):
    with Postgres(tmp_path / "original") as original:
        ask(original.url, "CREATE TABLE kept AS SELECT 7 AS n")
    subprocess.run(["cp", "-r", tmp_path / "original", tmp_path / "copy"], check=True)
    with Postgres(tmp_path / "copy") as copy:
        assert ask(copy.url, "SELECT n FROM kept") == 7


def test_the_files_of_another_user_are_left_alone_and_named_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "pgdata").mkdir()
    if os.geteuid() == 0:
        os.chown(tmp_path / "pgdata", pwd.getpwnam("daemon").pw_uid, -1)
    else:
        # Only root can give files away, so here it is Postgres that is someone else.
        monkeypatch.setattr("moorage_sandbox.postgres._unprivileged_account", lambda: pwd.getpwnam("nobody"))
    theirs = (tmp_path / "pgdata").owner()
    with pytest.raises(MoorageError) as refused, Postgres(tmp_path):
        pass
    assert f"belongs to the user {theirs}," in str(refused.value)
    assert f"chown -R nobody {tmp_path / 'pgdata'}" in str(refused.value)
    assert (tmp_path / "pgdata").owner() == theirs


def test_an_ordinary_user_is_told_that_a_folder_is_roots():
    uid = os.geteuid() or pwd.getpwnam("nobody").pw_uid
    with tempfile.TemporaryDirectory() as roots:
        # Only root can make a folder of root's.
        folder = "/usr" if os.geteuid() else roots
        done = subprocess.run([sys.executable, "-c", OWNER, folder, str(uid)], capture_output=True, text=True, input="")
    assert f"{folder} belongs to the user root," in done.stderr


def test_up_starts_its_postgres_again_and_exits_with_the_cause_if_it_cannot(tmp_path):
    directory = tmp_path / "data" / "postgres"
    with moorage_up(tmp_path, "--data", tmp_path / "data") as up:
        first = server_in(directory)
        first.kill()
        eventually(lambda: "Postgres answers" in up.log.read_text())
        assert "The private Postgres has stopped" in up.log.read_text()
        eventually(lambda: moorage("pause", "--server", up.grpc).returncode == 0)
        second = server_in(directory)
        assert second.pid != first.pid

        (directory / "pgdata").rename(directory / "moved")
        second.kill()
        assert up.process.wait(timeout=60) == 1
        assert "Cannot run Postgres in" in up.log.read_text().splitlines()[-1]


def test_a_server_that_keeps_stopping_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("moorage_sandbox.postgres._MAX_RESTARTS", 1)
    with Postgres(tmp_path) as server:

        def stop():
            os.kill(server.process_id(), signal.SIGQUIT)
            eventually(lambda: server.has_stopped)

        stop()
        server.restart()
        assert ask(server.url, "SELECT 1") == 1
        stop()
        with pytest.raises(MoorageError, match="has stopped 2 times"):
            server.restart()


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
