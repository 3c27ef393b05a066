"""Every call of the API, with each role and with none, over real TLS."""

import queue

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from moorage.client import Client
from moorage.model.errors import MoorageError
from moorage.rpc.auth import MAX_SMALL_MESSAGE_BYTES
from moorage.v1.admission_pb2 import SyncRequest
from moorage.v1.admission_pb2_grpc import AdmissionStub
from tests.support.calls import CALLS, LEAST_ROLE, TEAMS, outcome
from tests.support.commands import eventually, fetch, refusal, succeed
from tests.support.secrets import ROLES, Secrets

pytestmark = pytest.mark.slow

JOB = """
apiVersion: batch/v1
kind: Job
metadata: {name: train, labels: {moorage.dev/queue: detect}}
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: main, image: x, resources: {limits: {nvidia.com/gpu: 1}}}]
"""


def named(name):
    return next(each for each in CALLS if each.name == name)


def test_only_an_admin_pauses_and_resumes_and_does_so_in_the_name_of_the_token(up, secrets):
    admin, manager = (secrets.env(up, each) for each in (secrets.admin, secrets.tokens["manager"]))
    assert "Ask an admin" in refusal("pause", code=1, **manager)
    assert "paused by admin" in succeed("pause", **admin)
    assert "Ask an admin" in refusal("resume", code=1, **manager)
    assert "paused" not in succeed("resume", **admin)
    assert "removed by admin" in succeed("get", "history", **admin)


def test_the_command_line_acts_as_the_holder_of_its_token(up, secrets, tmp_path):
    (tmp_path / "teams.yaml").write_text(TEAMS)
    (tmp_path / "job.yaml").write_text(JOB)
    token = secrets.grant("ada", "member", "--group=cv")
    ada, member, manager = (secrets.env(up, each) for each in (token, *map(secrets.tokens.get, ("member", "manager"))))
    assert "Ask an admin" in refusal("apply", "-f", tmp_path / "teams.yaml", code=1, **manager)
    succeed("apply", "-f", tmp_path / "teams.yaml", **secrets.env(up, secrets.admin))
    for flags in ((), ("--dry-run",)):
        assert "may not submit to Queue/detect" in refusal(
            "apply", "-f", tmp_path / "job.yaml", *flags, code=1, **member
        )
    succeed("apply", "-f", tmp_path / "job.yaml", "--submitter=bob", **ada)
    assert '"submitter": "ada"' in succeed("get", "workloads", "-ojson", **member)
    assert "may not change default/train" in refusal("cancel", "train", code=1, **member)
    succeed("cancel", "train", **ada)
    assert "may not change the budget" in refusal("budget", "set", "vision", "90%", code=1, **manager)
    succeed("budget", "set", "detect", "50%", **manager)
    assert "by a-manager" in succeed("budget", "show", **member)
    assert not any(secret in up.log.read_text() for secret in (token, secrets.admin, *secrets.tokens.values()))


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_a_call_is_open_to_its_roles_and_to_nobody_else(up, secrets, call):
    least = ROLES.index(LEAST_ROLE[call.name])
    with secrets.channel(up.grpc) as link:
        for stranger in (None, "Bearer", "Bearer wrong", secrets.admin, f"Basic {secrets.admin}"):
            assert outcome(link, call, stranger) == "UNAUTHENTICATED"
        reasons = [outcome(link, call, f"Bearer {secrets.tokens[role]}") for role in ROLES]
    assert reasons[:least] == ["FORBIDDEN"] * least
    assert not {"FORBIDDEN", "UNAUTHENTICATED", "UNAVAILABLE", "INTERNAL"}.intersection(reasons[least:])


def test_only_a_certificate_of_the_deployment_makes_a_service_and_only_on_the_port_for_peers(up, secrets, tmp_path):
    load, viewer = named("Load"), f"Bearer {secrets.tokens['viewer']}"
    with secrets.channel(up.peers, secrets) as own, secrets.channel(up.grpc, secrets) as public:
        assert [outcome(own, load), outcome(own, load, viewer)] == [None, "FORBIDDEN"]
        assert outcome(public, load) == "UNAUTHENTICATED"
    for certified_by in (None, Secrets(tmp_path)):
        with secrets.channel(up.peers, certified_by) as link:
            assert outcome(link, load, f"Bearer {secrets.tokens['service']}") == "UNAVAILABLE"


def test_a_client_that_lacks_the_ca_or_a_token_is_told_what_to_set(up, secrets):
    env = secrets.env(up, secrets.admin)
    assert "MOORAGE_CA" in refusal("get", "nodes", code=1, **env | {"MOORAGE_CA": ""})
    assert "MOORAGE_TOKEN" in refusal("get", "nodes", code=1, **env | {"MOORAGE_TOKEN": ""})
    assert "CA certificate" in refusal("get", "nodes", **env | {"MOORAGE_CA": str(secrets.access)})


def test_a_members_request_is_small_and_nonsense_is_refused(up, secrets):
    # One unknown field, of 4 MiB.
    large = b"\x7a\x80\x80\x80\x02" + bytes(MAX_SMALL_MESSAGE_BYTES)
    with secrets.channel(up.grpc) as link:
        reasons = [outcome(link, named("Submit"), f"Bearer {secrets.tokens[role]}", large) for role in ROLES[1:4]]
        assert reasons == ["LIMIT_EXCEEDED", "LIMIT_EXCEEDED", None]
        assert outcome(link, named("Submit"), f"Bearer {secrets.admin}", b"\xff") == "INVALID_FIELD"


def test_a_token_that_is_revoked_ends_even_its_open_stream(up, secrets):
    with Client(up.grpc, token=secrets.grant("leaver", "viewer"), ca=secrets.ca) as client:

        def is_let_in():
            try:
                return client.queues() is not None
            except MoorageError:
                return False

        eventually(is_let_in)
        changes = client.watch()
        next(changes)
        succeed("access", "revoke", "leaver", "--access", secrets.access)
        eventually(lambda: not is_let_in())
        with pytest.raises(MoorageError, match="not known here"):
            list(changes)


def test_a_token_that_is_revoked_writes_nothing_more_on_its_stream(up, secrets):
    token, messages = secrets.grant("mirror", "service"), queue.Queue()
    with secrets.channel(up.grpc) as link:
        eventually(lambda: not outcome(link, named("GetCaller"), f"Bearer {token}"))
        sync = AdmissionStub(link).Sync(iter(messages.get, None), metadata=[("authorization", f"Bearer {token}")])
        messages.put(SyncRequest(source="kubernetes"))
        next(sync)
        succeed("access", "revoke", "mirror", "--access", secrets.access)
        eventually(lambda: outcome(link, named("GetCaller"), f"Bearer {token}"))
        messages.put(SyncRequest(source="kubernetes", config={"queues": [{"name": "Queue/late"}]}))
        with pytest.raises(grpc.RpcError):
            next(sync)
        messages.put(None)
    assert "Queue/late" not in succeed("get", "queues", **secrets.env(up, secrets.admin))


def test_a_stranger_hears_of_health_with_their_request_unread_and_gets_no_reflection(up, secrets):
    unknown, viewer = HealthCheckRequest(service="none"), [("authorization", f"Bearer {secrets.tokens['viewer']}")]
    with secrets.channel(up.grpc) as link:
        health, reflect = HealthStub(link), ServerReflectionStub(link).ServerReflectionInfo
        assert health.Check(unknown).status == next(health.Watch(unknown)).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(unknown, metadata=viewer)
        asked = [ServerReflectionRequest(list_services="")]
        assert next(reflect(iter(asked), metadata=viewer)).list_services_response.service
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(reflect(iter(asked)))


def test_the_port_for_peers_needs_an_access_file_beyond_loopback(secrets):
    # It has no database either, so that nothing would listen even if the refusal were missing.
    assert "--peer-listen" in refusal("up", f"--tls={secrets.folder}", "--peer-listen=0.0.0.0:0")


def test_metrics_need_a_token_and_the_probes_do_not(up, secrets):
    def status(path, token=""):
        return fetch(up.http + path, secrets.ca, token)[0]

    assert up.http.startswith("https://")
    assert [status(path) for path in ("/livez", "/readyz", "/metrics")] == [200, 200, 401]
    assert status("/metrics", secrets.tokens["viewer"]) == 200
    # A header that is too long is refused, and must not be quoted in the log.
    assert status("/metrics", secrets.admin + "x" * 9_000) == 400
    assert secrets.admin[:20] not in up.log.read_text()
