"""Answers the API server's admission reviews."""

import base64
import logging
from functools import partial

import msgspec
from aiohttp import web

from moorage.model.fleet import GPU
from moorage_k8s.cache.declared_kinds import use_installed_kinds
from moorage_k8s.cache.definitions import LOCAL_QUEUES
from moorage_k8s.client.api import Api, ApiError, Resource
from moorage_k8s.client.metadata import Json
from moorage_k8s.install.policies import policies
from moorage_k8s.install.policies.policy import Policy
from moorage_k8s.install.webhook_registration import POLICIES_PATH, PROBE_LABEL, PROBE_PATH
from moorage_k8s.webhook.mutations import MutationError, Mutations, Permission

log = logging.getLogger(__name__)

_ACCESS_REVIEWS = Resource("authorization.k8s.io", ("v1",), "subjectaccessreviews", "SubjectAccessReview")
# An object and its earlier version, each as large as the API server takes.
_MAX_REVIEW_BYTES = 8 << 20


class _Review(msgspec.Struct):
    request: Json


def _mutating_policies() -> dict[str, Policy]:
    """Only their conditions depend on the cluster's accelerators, and the API server has tested those."""
    return {each.name: each for each in policies(LOCAL_QUEUES.versions[0], dra_resources=[GPU]) if each.mutation}


class Webhook:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._policies = _mutating_policies()
        self._mutations = Mutations()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=_MAX_REVIEW_BYTES)
        app.add_routes([web.post(POLICIES_PATH + "{name}", self._review), web.post(PROBE_PATH, self._review)])
        return app

    async def _policy(self, name: str) -> Policy:
        """That of an admin's kind is made anew each time, as the kind may have been installed or changed since."""
        if name in self._policies:
            return self._policies[name]
        await use_installed_kinds(self._api)
        if not (found := _mutating_policies().get(name)):
            raise web.HTTPNotFound(text=f"There is no policy {name}.")
        return found

    async def reaches_the_api_server(self) -> bool:
        try:
            await self._api.call_raw("GET", "/version", tries=1)
        except ApiError:
            return False
        return True

    async def _review(self, call: web.Request) -> web.Response:
        """After an error, the API server does what the webhook's failure policy says."""
        name = call.match_info.get("name", PROBE_PATH)
        try:
            request = msgspec.json.decode(await call.read(), type=_Review).request
            response = {"uid": request["uid"], "allowed": True}
            patch = await self._patch(name, request)
        except (msgspec.DecodeError, KeyError) as error:
            raise web.HTTPBadRequest(text=f"This is no AdmissionReview: {error}") from None
        except (ApiError, MutationError) as error:
            log.warning("The policy %s could not be applied: %s", name, error)
            raise web.HTTPInternalServerError(text=f"The policy {name} could not be applied: {error}") from None
        if patch:
            response |= {"patchType": "JSONPatch", "patch": base64.b64encode(msgspec.json.encode(patch)).decode()}
        return web.json_response({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    async def _patch(self, name: str, request: Json) -> list[Json]:
        if name == PROBE_PATH:
            return [{"op": "remove", "path": f"/metadata/labels/{PROBE_LABEL}"}]
        policy = await self._policy(name)
        params: Json = {}
        if policy.default_queue:
            found = await self._api.items(LOCAL_QUEUES, request["namespace"], fieldSelector="metadata.name=default")
            if not found:
                return []
            params = {"metadata": {"name": found[0]["metadata"]["name"]}}
        return await self._mutations.patch(
            policy.mutation, request, params, partial(self._is_allowed, request["userInfo"])
        )

    async def _is_allowed(self, user: Json, permission: Permission) -> bool:
        spec = {field: user.get(field) for field in ("uid", "groups", "extra")}
        spec |= {"user": user["username"], "resourceAttributes": permission._asdict()}
        answer = await self._api.call("POST", _ACCESS_REVIEWS.path(), {"spec": spec})
        return bool(answer["status"]["allowed"])
