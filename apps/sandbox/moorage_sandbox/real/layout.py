"""The addresses and files of a real cluster, on which its owner, its control plane and its nodes agree."""

from pathlib import Path

import msgspec

# The control plane and DNS are here, and it routes between the nodes. It exists only in the private network.
GATEWAY = "10.200.0.1"
NODE_PREFIX_BITS = 24
MOST_NODES = 16
GPU = "nvidia.com/gpu"
# Each of these is a new, empty file system in memory: once for the control plane, and once more for each node.
PRIVATE_FOLDERS = (Path("/run"), Path("/var/lib"), Path("/var/log"))


class NodeLayout(msgspec.Struct, frozen=True):
    cluster_directory: str
    index: int
    gpus: int
    # Archives that it imports, besides the stand-in images.
    images: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"node-{self.index}"

    @property
    def address(self) -> str:
        return f"10.200.0.{10 + self.index}"

    @property
    def pod_subnet(self) -> str:
        return f"10.244.{self.index}.0/24"

    @property
    def directory(self) -> Path:
        """Holds the node's configuration and logs."""
        return Path(self.cluster_directory, self.name)

    @property
    def gpu_files(self) -> dict[str, Path]:
        """By device id. A GPU's file is empty while it is healthy, and otherwise holds its error."""
        return {f"gpu-{number}": self.directory / f"gpu-{number}" for number in range(self.gpus)}

    @property
    def allocation_error_file(self) -> Path:
        """While this holds an error, the device plugin fails every allocation with it."""
        return self.directory / "allocation-error"


class ClusterLayout(msgspec.Struct, frozen=True):
    directory: str
    nodes: list[NodeLayout]
    scheduler: bool
    mutating_policies: bool


def control_plane_directory(cluster_directory: str | Path) -> Path:
    return Path(cluster_directory, "control-plane")


def image_archive(cluster_directory: str | Path) -> Path:
    return Path(cluster_directory, "images", "images.tar")
