"""Tells the API server which writes to send to the webhook, and where that is.

Each mutating policy becomes a webhook with the same rules, selectors and condition, so that the API server sends
nothing else. The validating policies stay policies, as every Kubernetes from 1.30 serves those.
"""

from collections.abc import Iterable, Iterator

from moorage.rpc.tls import CA
from moorage_k8s.client.api import DEPLOYMENTS, SECRETS, Api, Resource
from moorage_k8s.client.metadata import Json
from moorage_k8s.install.policies.policy import GROUP, MADE_BY, UPDATE, Policy

MUTATING_WEBHOOKS = Resource(GROUP, ("v1",), "mutatingwebhookconfigurations", "MutatingWebhookConfiguration")
NAME = "moorage"
PATH = MUTATING_WEBHOOKS.path(name=NAME)
# The Deployment and the Service that serve it inside a cluster.
SERVICE = "moorage-webhook"
POLICIES_PATH = "/policies/"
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


def _calling(address: Json, policy: Policy) -> Json:
    path = POLICIES_PATH + policy.name
    return address | (
        {"url": address["url"] + path} if "url" in address else {"service": address["service"] | {"path": path}}
    )


def _webhooks(policy: Policy, address: Json) -> Iterator[Json]:
    for number, selector in enumerate(policy.selectors, start=1):
        for suffix, failure_policy, tests in _variants(policy):
            condition = " && ".join(f"({each})" for each in (policy.condition, *tests) if each)
            yield {
                "name": f"{policy.name}{f'-{number}' if number > 1 else ''}{suffix}.moorage.dev",
                "clientConfig": _calling(address, policy),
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
