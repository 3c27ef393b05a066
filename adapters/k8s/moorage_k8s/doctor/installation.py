"""Checks what Moorage needs of the control plane, and what of Moorage runs there."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from itertools import compress
from typing import NamedTuple

from moorage.manifests import keys
from moorage_k8s.cache import stores
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.declared_kinds import use_installed_kinds
from moorage_k8s.cache.definitions import DECLARED_KINDS
from moorage_k8s.client import leader_election
from moorage_k8s.client.api import DEFINITIONS, DEPLOYMENTS, NAMESPACE, PODS, Api
from moorage_k8s.client.events import Events
from moorage_k8s.client.metadata import Json, full_name, labels_of, now_ms, time_ms
from moorage_k8s.core import label_names
from moorage_k8s.doctor.findings import Finding, ok, problem, some_of, warning
from moorage_k8s.install import dra_resources, install, kueue_check, webhook_registration
from moorage_k8s.install.custom_kinds import is_installed
from moorage_k8s.install.policies.policy import GROUP
from moorage_k8s.install.probes import policies_in_force

_REVIEWS = "/apis/authorization.k8s.io/v1"
_INSTALL_AGAIN = "Run `helm upgrade`, or `moorage install` again."
# How old a Lease's renewal may be, which allows for clocks that differ.
_FRESH_MS = 60_000
# Schedulers that place gangs, each by a definition that it adds.
_RIVALS = {"podgroups.scheduling.volcano.sh": "Volcano", "queues.scheduling.run.ai": "KAI or Run:ai"}


class _Right(NamedTuple):
    verb: str
    group: str
    resource: str

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}"


_TO_INSTALL = (
    _Right("create", DEFINITIONS.group, DEFINITIONS.plural),
    _Right("create", GROUP, "validatingadmissionpolicies"),
    _Right("create", GROUP, webhook_registration.MUTATING_WEBHOOKS.plural),
    _Right("create", "rbac.authorization.k8s.io", "clusterrolebindings"),
    _Right("update", "", "namespaces"),
)
_TO_SCHEDULE = (
    _Right("create", "", "pods/binding"),
    _Right("create", "", "pods/eviction"),
    *(_Right("patch", "", each) for each in ("pods", "pods/status", "nodes")),
    *(_Right("patch", "batch", each) for each in ("jobs", "jobs/status")),
    _Right("delete", "", "pods"),
)


async def _deployments(api: Api, component: str) -> list[Json]:
    selector = f"app.kubernetes.io/name=moorage,app.kubernetes.io/component={component}"
    return await api.items(DEPLOYMENTS, labelSelector=selector)


async def version(api: Api) -> AsyncIterator[Finding]:
    found = f"It is Kubernetes {(await api.get('/version'))['gitVersion']}"
    if await install.obstacle_to_claiming(api) == install.TOO_OLD:
        yield problem(f"{found}, and does not serve ValidatingAdmissionPolicy.", "Upgrade it to 1.30 or later.")
    else:
        yield ok(f"{found}.")


async def claiming(api: Api) -> AsyncIterator[Finding]:
    has_policies, in_force = await install.policy_version(api), await policies_in_force(api)
    if all(in_force):
        yield ok(f"Queued work is claimed by {'admission policies' if has_policies else 'the webhook'}.")
        if new := set(await dra_resources.served(api)) - set(await dra_resources.noted(api)):
            yield problem(f"DRA has begun to serve {some_of(new)}, and pods that ask for it wait.", _INSTALL_AGAIN)
        if unused := [each["metadata"]["name"] for each in await api.items(DECLARED_KINDS) if not is_installed(each)]:
            yield problem(
                f"The Integration {some_of(unused)} is new or changed, and not in use.", "Run `moorage install`."
            )
    elif any(in_force) and webhook_registration.claims_work(await api.find(webhook_registration.PATH)):
        advice = "See that it runs, and that no firewall keeps the API server from its port."
        yield problem("The webhook does not answer, so queued work is refused.", advice)
    elif any(in_force):
        yield problem("Only some of the admission policies are in force.", _INSTALL_AGAIN)
    elif has_policies:
        yield warning("Moorage is not installed. It will use admission policies.", "Install the Helm chart.")
    else:
        advice = "Install the Helm chart, or outside the cluster run `moorage up --webhook HOST:PORT`."
        yield warning("Moorage is not installed. It will need its webhook, as MutatingAdmissionPolicy is off.", advice)


async def _refused(api: Api, rights: Iterable[_Right], subject: Json | None = None) -> list[str]:
    """`subject` is a user and its groups. With None it asks about the caller."""

    async def is_refused(right: _Right) -> bool:
        resource, _, subresource = right.resource.partition("/")
        asked = {"verb": right.verb, "group": right.group, "resource": resource, "subresource": subresource}
        path = f"{_REVIEWS}/{'' if subject else 'self'}subjectaccessreviews"
        return not (await api.post(path, {"spec": {"resourceAttributes": asked, **(subject or {})}}))["status"][
            "allowed"
        ]

    listed = list(rights)
    return list(map(str, compress(listed, await asyncio.gather(*map(is_refused, listed)))))


async def rights(api: Api) -> AsyncIterator[Finding]:
    if refused := await _refused(api, _TO_INSTALL):
        yield warning(f"You may not {some_of(refused)}.", "Install and upgrade as an administrator of the cluster.")
    else:
        yield ok("You may install Moorage.")
    await use_installed_kinds(api)
    watching = (_Right("watch", each.group, each.plural) for each in stores.all_stores(Cluster(Events(api))))
    needed = (*watching, *_TO_SCHEDULE)
    for adapter in await _deployments(api, "adapter"):
        pod, namespace = adapter["spec"]["template"]["spec"], adapter["metadata"]["namespace"]
        if "--shadow" in pod["containers"][0].get("args", ()):
            continue
        user = f"system:serviceaccount:{namespace}:{pod.get('serviceAccountName', 'default')}"
        groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
        if refused := await _refused(api, needed, {"user": user, "groups": groups}):
            yield problem(f"The adapter may not {some_of(refused)}.", "Run `helm upgrade`, or apply deploy/rbac.yaml.")
        else:
            yield ok("The adapter has its rights.")


async def adapter(api: Api) -> AsyncIterator[Finding]:
    leases = (each["spec"] for each in await install.adapters_leases(api))
    holders = {each.get("holderIdentity") for each in leases if time_ms(each.get("renewTime")) > now_ms() - _FRESH_MS}
    leaders = [each for each in holders if each and each != leader_election.UNINSTALLED]
    if len(leaders) > 1:
        yield problem(f"Adapters in several namespaces lead: {some_of(leaders)}.", "Keep one installation.")
    elif leaders:
        yield ok(f"{leaders[0]} leads.")
    elif not any(await policies_in_force(api)):
        return
    elif not await api.find(f"/api/v1/namespaces/{NAMESPACE}") and not await _deployments(api, "adapter"):
        found = "An adapter outside the cluster can hold no Lease, so nothing shows whether one runs, or two."
        yield warning(found, f"Run `kubectl create namespace {NAMESPACE}`.")
    else:
        advice = f"Read `kubectl -n {NAMESPACE} logs deployment/moorage-adapter`, or start `moorage up`."
        yield problem("No adapter leads, so no queued work starts.", advice)


async def services(api: Api) -> AsyncIterator[Finding]:
    found = [each for name in ("admission", "placement") for each in await _deployments(api, name)]
    for each in filter(None, map(_not_ready, found)):
        yield each


def _not_ready(deployment: Json) -> Finding | None:
    meta = deployment["metadata"]
    advice = f"`kubectl -n {meta['namespace']} logs deployment/{meta['name']}` says why."
    is_ready = deployment["status"].get("readyReplicas")
    return None if is_ready else problem(f"No pod of {full_name(deployment)} is ready.", advice)


def _is_anothers(pod: Json) -> bool:
    return pod["spec"]["schedulerName"] not in ("default-scheduler", label_names.SCHEDULER) and (
        keys.MANAGED not in labels_of(pod)
    )


async def rivals(api: Api) -> AsyncIterator[Finding]:
    webhooks = await kueue_check.webhooks(api, webhook_registration.MUTATING_WEBHOOKS)
    kueue = await kueue_check.activity(api, kueue_check.namespaces_of(webhooks))
    if kueue:
        advice = "Try Moorage beside it in shadow mode, and then run `moorage install --from-kueue`."
        yield problem(f"Kueue's controller is active: {kueue}.", advice)
    installed = [name for plural, name in _RIVALS.items() if await api.find(DEFINITIONS.path(name=plural))]
    selector = f"status.phase!=Succeeded,status.phase!=Failed,spec.schedulerName!={label_names.SCHEDULER}"
    pods = filter(_is_anothers, await api.items(PODS, fieldSelector=selector))
    named = [f"{name} ({count:,} pods)" for name, count in Counter(e["spec"]["schedulerName"] for e in pods).items()]
    if installed or named:
        advice = "Give it nodes of its own, or it can take those that Moorage keeps for a gang."
        yield warning(f"There is another scheduler: {some_of(installed + named)}.", advice)
    elif not kueue:
        yield ok("There is no other batch scheduler.")


async def database(api: Api) -> AsyncIterator[Finding]:
    """A ledger is ready only while its database answers."""
    ledgers = await _deployments(api, "ledger")
    for each in ledgers:
        yield _not_ready(each) or ok(f"{full_name(each)} reaches its database.")
    if not ledgers:
        yield warning("No ledger runs in the cluster.", "To check a Postgres of your own, give --database URL.")
