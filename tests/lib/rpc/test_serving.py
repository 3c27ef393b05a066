"""Errors, health and failures, as a client with gRPC's default settings meets them."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.calls import rpc
from moorage.rpc.serving import Server
from moorage.rpc.statuses import error_of
from moorage.v1 import ledger_pb2 as pb
from moorage.v1 import ledger_pb2_grpc


class Failing(ledger_pb2_grpc.LedgerServicer):
    """Fails every call with the error that it was given."""

    name = "moorage.v1.Ledger"

    def __init__(self, error):
        self.error = error

    def register(self, server):
        ledger_pb2_grpc.add_LedgerServicer_to_server(self, server)

    async def run(self, set_health):
        self.set_health = set_health
        await asyncio.Event().wait()

    @rpc
    async def Lead(self, request, context):
        raise self.error

    @rpc
    async def Load(self, request, context):
        yield pb.LoadResponse()
        raise self.error


@asynccontextmanager
async def connected_to(service):
    server = Server("127.0.0.1:0")
    options = [("grpc.enable_http_proxy", 0)]
    async with server.serving(service), grpc.aio.insecure_channel(server.address, options=options) as link:
        yield link


async def failure_with(error):
    async with connected_to(Failing(error)) as link:
        call = ledger_pb2_grpc.LedgerStub(link).Lead(pb.LeadRequest())
        with pytest.raises(grpc.RpcError) as failed:
            await call
        return failed.value, await rpc_status.aio.from_call(call)


@pytest.mark.parametrize("reason", [*Reason, "FROM_A_LATER_RELEASE"])
async def test_an_error_arrives_with_all_of_its_parts(reason):
    failure, _ = await failure_with(MoorageError(reason, "is 悪い.", field="count", subject="train"))
    error = error_of(failure)
    assert (error.reason, error.subject, error.field, error.message) == (reason, "train", "count", "is 悪い.")


async def test_another_language_reads_the_standard_details():
    failure, status = await failure_with(MoorageError(Reason.INVALID_FIELD, "is 0.", field="count"))
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    assert status.details[0].Unpack(info)
    assert status.details[1].Unpack(bad_request)
    assert (failure.code(), failure.details()) == (grpc.StatusCode.INVALID_ARGUMENT, "count: is 0.")
    assert (info.domain, info.reason) == ("moorage.dev", "INVALID_FIELD")
    assert bad_request.field_violations[0].field == "count"


async def test_an_error_that_quotes_long_text_still_fits_in_the_trailers():
    long = "名" * 100_000
    failure, _ = await failure_with(MoorageError(Reason.NOT_FOUND, long, field=long, subject=long))
    error = error_of(failure)
    assert (error.reason, set(error.message)) == ("NOT_FOUND", {"名"})


async def test_a_bug_goes_to_the_log_and_not_to_the_caller(caplog):
    failure, _ = await failure_with(KeyError("a detail of the server"))
    assert (failure.code(), error_of(failure).reason) == (grpc.StatusCode.INTERNAL, "INTERNAL")
    assert "a detail of the server" not in failure.details()
    assert "a detail of the server" in caplog.text


async def test_a_stream_that_fails_midway_carries_its_reason():
    async with connected_to(Failing(MoorageError(Reason.SUPERSEDED, "is over."))) as link:
        stream = ledger_pb2_grpc.LedgerStub(link).Load(pb.LoadRequest())
        assert await stream.read() == pb.LoadResponse()
        with pytest.raises(grpc.RpcError) as failed:
            await stream.read()
    assert error_of(failed.value).reason == "SUPERSEDED"


async def test_health_is_what_the_service_last_said():
    service = Failing(None)
    async with connected_to(service) as link:

        async def health():
            check = health_pb2_grpc.HealthStub(link).Check
            responses = [await check(health_pb2.HealthCheckRequest(service=name)) for name in ("", service.name)]
            return {health_pb2.HealthCheckResponse.ServingStatus.Name(each.status) for each in responses}

        assert await health() == {"NOT_SERVING"}
        await service.set_health(True)
        assert await health() == {"SERVING"}


async def test_a_service_that_fails_stops_the_server_with_its_error():
    class Doomed(Failing):
        async def run(self, set_health):
            raise self.error

    with pytest.raises(MoorageError, match="cannot go on"):
        async with connected_to(Doomed(MoorageError(Reason.STALE_EPOCH, "cannot go on"))):
            await asyncio.Event().wait()


def test_a_write_to_a_breaking_connection_is_an_outage_and_no_failure_of_the_server():
    none = grpc.aio.Metadata()
    failure = grpc.aio.AioRpcError(grpc.StatusCode.INTERNAL, none, none, "Internal error from Core")
    assert error_of(failure).reason == "UNAVAILABLE"
