"""A cluster that has every kind, and the example of each."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import yaml

from moorage.manifests.files import integrations_in
from moorage.model.errors import MoorageError
from moorage_k8s.install.install import declare
from moorage_k8s.kinds import INTEGRATIONS
from tests.k8s import operators
from tests.k8s.stand_ins import running
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.k8s_objects import GPU, apply
from tests.support.scene import node, prepare, scene_on
from tests.support.system import eventually

EXAMPLES = Path(__file__).parents[3] / "examples" / "kinds"
OWN_KIND = EXAMPLES / "own" / "integration.yaml"
CPU_NODE = node("cpus", allocatable={GPU: "0"}, taints=[])


def documents(name):
    return list(yaml.safe_load_all(next(EXAMPLES.rglob(f"{name.lower()}.yaml")).read_text()))


def example(kind):
    return documents(kind)[-1]


def with_every_kind(cluster):
    operators.define(cluster, *operators.CONTROLLERS, "ClusterTrainingRuntime")
    asyncio.run(declare(cluster.kubeconfig, False, print, integrations_in(OWN_KIND)))
    prepare(cluster)
    operators.once_accepted(cluster, documents("TrainJob")[0], example("RenderJob"))
    cluster.kubectl("delete", "renderjobs", "--all")
    adapter_kubeconfig(cluster)


def controllers(cluster, kind):
    return running(cluster, *operators.CONTROLLERS[kind])


@asynccontextmanager
async def scene_with(cluster, database_url, kind):
    children = {"RayJob": "rayclusters,", "RayService": "rayclusters,", "TrainJob": "jobsets,"}.get(kind, "")
    leftovers = f"{operators.RESOURCES[kind][1]},{children}workloads,"
    async with scene_on(cluster, database_url, leftovers) as scene, controllers(cluster, kind):
        yield scene


async def once_claimed(scene, item):
    """Creates it once the API server suspends such objects, which is a moment after their kind is declared."""
    kind = INTEGRATIONS[item["kind"]]

    def is_claimed():
        with suppress(MoorageError):
            return kind.is_suspended(json.loads(apply(scene.cluster, item, flags=["--dry-run=server", "-o", "json"])))

    await eventually(lambda: asyncio.to_thread(is_claimed))
    await scene.apply(item)
