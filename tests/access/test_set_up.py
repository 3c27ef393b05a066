"""The access file, the certificates and the flags, right and wrong."""

import shutil

import pytest

from moorage.client import Client
from moorage.manifests.configuration.grants import read_grants
from moorage.model.access import Caller, Grant, Role
from moorage.model.errors import MoorageError
from moorage.rpc import identities
from moorage.rpc.certificates import Certificate
from moorage.rpc.identities import Identities, digest_of
from moorage.rpc.tls import Tls
from tests.support.commands import eventually, fetch, moorage, moorage_up, refusal, succeed
from tests.support.secrets import Secrets

SECRET = "s3cret-of-ada"
HASH = digest_of(SECRET)
CLEAN = f"name,role,groups,token_sha256\nada,viewer,cv nlp,{HASH}\ngroup:cv,member,,\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n\r\n"),
        f'Roles\nRole, Name, Token SHA256, Groups\nViewer, ada, {HASH.upper()}, "cv, nlp"\nMEMBER, group:cv\n',
    ],
)
def test_an_access_file_reads_the_same_however_it_was_saved(text):
    expected = Grant("ada", Role.VIEWER, ("cv", "nlp"), HASH), Grant("group:cv", Role.MEMBER)
    assert read_grants(text.encode(), "access.csv") == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"bob,member,,{SECRET}", "never the token"),
        (f"bob,{SECRET},,", "is not a role"),
        (f"bob,member,,,{SECRET}", "no title"),
        (f"bob,member,,{HASH}", "earlier row"),
        (f"group:x,member,,{'0' * 64}", "cannot stand for a group"),
        ("bob,member,cv,", "only with a token"),
        (",member,,", "is missing"),
    ],
)
def test_a_bad_row_is_named_and_never_quoted(row, cause):
    with pytest.raises(MoorageError, match=f"access.csv:4.*{cause}") as caught:
        read_grants((CLEAN + row).encode(), "access.csv")
    assert SECRET not in str(caught.value)


async def test_the_highest_role_counts_and_a_broken_edit_leaves_the_last_good_file_in_force(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(identities, "_REREAD_S", 0)
    (path := tmp_path / "access.csv").write_text(CLEAN)
    known = Identities(path)
    path.write_text(f"{CLEAN}bob,member,,{SECRET}")
    assert await known.caller(f"bearer {SECRET}") == Caller("ada", Role.MEMBER, ("cv", "nlp"))
    assert "access.csv:4" in caplog.text
    assert SECRET not in caplog.text
    with pytest.raises(MoorageError, match="not known here"):
        await known.caller(f"Bearer {HASH}")


def test_a_token_never_crosses_a_network_unencrypted_and_is_never_quoted():
    for address, token, cause in (
        ("moorage.invalid:1", SECRET, "unencrypted"),
        ("127.0.0.1:1", f"{SECRET}\nx", "Copy"),
    ):
        with pytest.raises(MoorageError, match=cause) as caught:
            Client(address, token=token)
        assert SECRET not in str(caught.value)


def test_a_certificate_that_cannot_serve_is_refused_at_the_start(tmp_path):
    Secrets(tmp_path)
    assert (tmp_path / "tls.key").stat().st_mode & 0o077 == (tmp_path / "admin.token").stat().st_mode & 0o077 == 0
    other = Certificate("somebody")
    (tmp_path / "tls.key").write_text(other.key_pem)
    with pytest.raises(MoorageError, match="with its unencrypted key"):
        Tls(tmp_path)
    (tmp_path / "tls.crt").write_text(other.pem)
    with pytest.raises(MoorageError, match="common name"):
        Tls(tmp_path)


@pytest.mark.parametrize(
    "command", ["up --database=x", "serve admission", "serve placement", "serve ledger --database=x", "serve k8s"]
)
def test_beyond_loopback_a_service_needs_both_tls_and_authentication(command):
    for flags in ((), ("--tls=certificates",), ("--access=access.csv",)):
        assert "needs TLS and authentication" in refusal(*command.split(), "--http=0.0.0.0:0", *flags)


def test_flags_that_cannot_work_together_say_what_is_missing(secrets):
    for flags, missing in (
        (["--listen=0.0.0.0:0", f"--tls={secrets.folder}"], "--access"),
        (["--token-review"], "--access"),
        (["--peer-listen=127.0.0.1:0"], "--tls"),
        ([f"--access={secrets.access}"], "--tls"),
    ):
        assert missing in refusal("serve", "placement", *flags)


def test_the_commands_overwrite_nothing_and_refuse_what_they_cannot_store(secrets):
    before, file = secrets.access.read_text(), f"--access={secrets.access}"
    assert "in the way" in refusal("access", "init", secrets.folder)
    assert "is not a role" in refusal("access", "grant", "bob", "boss", file)
    assert "must start with" in refusal("access", "grant", "=cmd()", "viewer", file)
    assert "no row" in refusal("access", "revoke", "nobody", file, code=1)
    assert secrets.access.read_text() == before


@pytest.mark.slow
def test_a_renewed_certificate_is_served_with_no_restart_and_a_broken_one_is_not(tmp_path):
    first, second = Secrets(tmp_path / "first"), Secrets(tmp_path / "second")
    old_ca = shutil.copy(first.ca, tmp_path / "old-ca.crt")
    with moorage_up(tmp_path, "--data", tmp_path, *first.flags, "--peer-listen=127.0.0.1:0") as up:
        env = first.env(up, first.admin)
        succeed("get", "queues", **env)
        for name in ("ca.crt", "tls.crt", "tls.key"):
            shutil.copy(second.folder / name, first.folder / name)
        eventually(lambda: moorage("get", "queues", **env).returncode == 0)
        assert moorage("get", "queues", **env | {"MOORAGE_CA": str(old_ca)}).returncode == 1
        assert fetch(f"{up.http}/livez", ca=first.ca)[0] == 200

        (first.folder / "tls.key").write_text("half written")
        eventually(lambda: fetch(f"{up.http}/livez", ca=first.ca) and "last good one stays" in up.log.read_text())
        succeed("get", "queues", **env)
