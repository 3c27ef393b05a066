"""Tells the API server which writes to send to the webhook, and where that is.

Each mutating policy becomes a webhook with the same rules, selectors and condition, so that the API server sends
nothing else. The validating policies stay policies, as every Kubernetes from 1.30 serves those.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator

from moorage.rpc.tls import CA
from moorage_k8s.client.api import APPLY_PATCH, DEPLOYMENTS, LEASES, SECRETS, Api, Resource
from moorage_k8s.client.metadata import Json, labels_of
from moorage_k8s.install.editing import Editor
from moorage_k8s.install.policies.policy import CREATE, GROUP, MADE_BY, UPDATE, Policy, rule

MUTATING_WEBHOOKS = Resource(GROUP, ("v1",), "mutatingwebhookconfigurations", "MutatingWebhookConfiguration")
NAME = "moorage"
PATH = MUTATING_WEBHOOKS.path(name=NAME)
# The Deployment and the Service that serve it inside a cluster.
SERVICE = "moorage-webhook"
POLICIES_PATH = "/policies/"
# It answers there by taking this label off.
PROBE_PATH, PROBE_LABEL = "/probe", "moorage-probe"
_PROBE = "moorage-probe"
_TIMEOUT_S = 10
_COMMON = {"admissionReviewVersions": ["v1"], "sideEffects": "None"}


def _needed_for(policy: Policy) -> str:
    """The writes that are refused while the webhook is down. Others then go through unchanged."""
    tests = [policy.refused_if_unknown] if policy.default_queue else []
    if not policy.spares_kube_system:
        tests.append("request.namespace != 'kube-system'")
    if any(UPDATE in each["operations"] for each in policy.rules):
        # Or nothing could remove a finalizer.
        tests.append("!has(object.metadata.deletionTimestamp)")
    return " && ".join(tests)


def _variants(policy: Policy) -> Iterator[tuple[str, str, list[str]]]:
    """The suffix of the name, the failure policy and the conditions of each webhook."""
    if policy.best_effort:
        yield "", "Ignore", []
    elif needed := _needed_for(policy):
        yield "", "Fail", [needed]
        yield "-optional", "Ignore", [f"!({needed})"]
    else:
        yield "", "Fail", []


def _calling(address: Json, path: str) -> Json:
    return address | (
        {"url": address["url"] + path} if "url" in address else {"service": address["service"] | {"path": path}}
    )


def _webhooks(policy: Policy, address: Json) -> Iterator[Json]:
    for number, selector in enumerate(policy.selectors, start=1):
        for suffix, failure_policy, tests in _variants(policy):
            condition = " && ".join(f"({each})" for each in (policy.condition, *tests) if each)
            yield {
                "name": f"{policy.name}{f'-{number}' if number > 1 else ''}{suffix}.moorage.dev",
                "clientConfig": _calling(address, POLICIES_PATH + policy.name),
                "rules": list(policy.rules),
                "matchConditions": [{"name": "applies", "expression": condition}] if condition else [],
                "failurePolicy": failure_policy,
                "timeoutSeconds": _TIMEOUT_S,
                **policy.selection(selector),
                **_COMMON,
            }


def manifest(address: Json, policies: Iterable[Policy]) -> Json:
    """`address` is a clientConfig. The first webhook has no rules, and keeps it for the next install."""
    # A webhook sees what those before it did, so one that gives a queue comes after those that look for one.
    mutating = sorted((each for each in policies if each.mutation), key=lambda each: bool(each.default_queue))
    webhooks = [webhook for each in mutating for webhook in _webhooks(each, address)]
    return {
        "apiVersion": f"{GROUP}/v1",
        "kind": MUTATING_WEBHOOKS.kind,
        "metadata": {"name": NAME, "labels": {MADE_BY: "moorage"}},
        "webhooks": [{"name": "address.moorage.dev", "clientConfig": address, **_COMMON}, *webhooks],
    }


def claims_work(registration: Json | None) -> bool:
    return bool(registration and any(each.get("rules") for each in registration["webhooks"]))


async def _address_of_service(api: Api, namespace: str) -> Json | None:
    deployment = await api.find(DEPLOYMENTS.path(namespace, SERVICE))
    for volume in deployment["spec"]["template"]["spec"].get("volumes", ()) if deployment else ():
        if volume["name"] == "tls" and (
            secret := await api.find(SECRETS.path(namespace, volume["secret"]["secretName"]))
        ):
            return {
                "service": {"namespace": namespace, "name": SERVICE, "port": 443},
                "caBundle": secret["data"].get(CA),
            }
    return None


async def find_address(api: Api) -> Json | None:
    """Of the webhook that runs in Moorage's namespace, or else of the one that is registered."""
    if found := await _address_of_service(api, api.namespace):
        return found
    registration = await api.find(PATH)
    return registration["webhooks"][0]["clientConfig"] if registration else None


async def check_answers(editor: Editor, address: Json) -> None:
    """Before any write depends on it, a registration for one dry run shows that the API server can call it."""
    marked = {PROBE_LABEL: "true"}
    webhook = {
        "name": "probe.moorage.dev",
        "clientConfig": _calling(address, PROBE_PATH),
        "rules": [rule(LEASES.group, [LEASES.plural], CREATE)],
        "objectSelector": {"matchLabels": marked},
        "failurePolicy": "Ignore",
        "timeoutSeconds": _TIMEOUT_S,
        **_COMMON,
    }
    path, lease = MUTATING_WEBHOOKS.path(name=_PROBE), {"metadata": {"name": _PROBE, "labels": marked}}

    async def answers(api: Api) -> bool:
        return PROBE_LABEL not in labels_of(await api.post(LEASES.path("kube-system"), lease, dryRun="All"))

    if editor.dry_run:
        return
    registration = manifest(address, []) | {"metadata": {"name": _PROBE}, "webhooks": [webhook]}
    await editor.api.patch(path, registration, APPLY_PATCH, force="true")
    try:
        advice = "See that it runs, and that no firewall stands between them. Nothing was changed"
        await editor.wait_until(answers, f"the API server has no answer from Moorage's webhook. {advice}.")
    finally:
        await editor.api.delete(path)


async def trust(api: Api, authority: bytes) -> None:
    """Adds to those that the API server trusts, as another replica may still serve the earlier certificate."""
    registration = await api.find(PATH) or {"webhooks": []}
    addresses = [each["clientConfig"] for each in registration["webhooks"] if "service" in each["clientConfig"]]
    if addresses and authority not in (trusted := b64decode(addresses[0].get("caBundle", ""))):
        for each in addresses:
            each["caBundle"] = b64encode(b"\n".join((trusted, authority))).decode()
        await api.call("PUT", PATH, registration)
