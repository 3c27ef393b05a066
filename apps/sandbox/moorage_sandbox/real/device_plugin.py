"""A kubelet device plugin that offers pretend GPUs. Runs as a process of a node.

A container gets the file of each of its GPUs, and their paths in `PRETEND_GPUS`. A failed GPU's file holds its error.
"""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from moorage_sandbox.real.layout import GPU, NodeLayout

KUBELET_SOCKET = Path("/var/lib/kubelet/device-plugins/kubelet.sock")
_OWN_SOCKET = KUBELET_SOCKET.with_name("pretend-gpus.sock")
_API_VERSION = "v1beta1"
_POLL_S = 0.2

# The part of the kubelet's device plugin API that is used here: each message's fields, numbered from 1.
_MESSAGES = {
    "Empty": [],
    "RegisterRequest": ["string version", "string endpoint", "string resource_name"],
    "Device": ["string id", "string health"],
    "ListAndWatchResponse": ["repeated Device devices"],
    "ContainerAllocateRequest": ["repeated string devices_ids"],
    "AllocateRequest": ["repeated ContainerAllocateRequest container_requests"],
    "Variable": ["string key", "string value"],
    "Mount": ["string container_path", "string host_path", "bool read_only"],
    "ContainerAllocateResponse": ["repeated Variable envs", "repeated Mount mounts"],
    "AllocateResponse": ["repeated ContainerAllocateResponse container_responses"],
}


def _message_classes() -> dict[str, Any]:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"string": field.TYPE_STRING, "bool": field.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="device_plugin.proto", syntax="proto3")
    for message_name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in enumerate(declarations, start=1):
            *repeated, kind, name = declaration.split()
            message.field.add(
                name=name,
                number=number,
                label=field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL,
                type=scalars.get(kind, field.TYPE_MESSAGE),
                type_name=None if kind in scalars else kind,
            )
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_API = _message_classes()


def _encode(message_name: str, **fields: object) -> bytes:
    encoded: bytes = _API[message_name](**fields).SerializeToString()
    return encoded


class _Plugin:
    def __init__(self, node: NodeLayout) -> None:
        self._node = node

    def options(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        return _encode("Empty")

    def list_and_watch(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        reported = None
        while context.is_active():
            devices = [
                {"id": device, "health": "Unhealthy" if file.read_text() else "Healthy"}
                for device, file in self._node.gpu_files.items()
            ]
            if devices != reported:
                reported = devices
                yield _encode("ListAndWatchResponse", devices=devices)
            time.sleep(_POLL_S)

    def allocate(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        if error := self._node.allocation_error_file.read_text():
            context.abort(grpc.StatusCode.UNKNOWN, error)
        containers = _API["AllocateRequest"].FromString(request).container_requests
        return _encode("AllocateResponse", container_responses=[self._grant(each.devices_ids) for each in containers])

    def _grant(self, devices: list[str]) -> dict[str, object]:
        files = {f"/dev/pretend-{device}": self._node.gpu_files[device] for device in sorted(devices)}
        return {
            "envs": [{"key": "PRETEND_GPUS", "value": " ".join(files)}],
            "mounts": [
                {"container_path": inside, "host_path": str(outside), "read_only": True}
                for inside, outside in files.items()
            ],
        }


def _serve(node: NodeLayout) -> None:
    plugin = _Plugin(node)
    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(plugin.options),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(plugin.list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(plugin.allocate),
    }
    service = grpc.method_handlers_generic_handler(f"{_API_VERSION}.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [service])
    server.add_insecure_port(f"unix:{_OWN_SOCKET}")
    server.start()
    with grpc.insecure_channel(f"unix:{KUBELET_SOCKET}") as kubelet:
        request = _encode("RegisterRequest", version=_API_VERSION, endpoint=_OWN_SOCKET.name, resource_name=GPU)
        register: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        register = kubelet.unary_unary(f"/{_API_VERSION}.Registration/Register")
        register(request, wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    _serve(msgspec.json.decode(sys.argv[1], type=NodeLayout))
