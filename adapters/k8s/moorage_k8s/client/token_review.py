"""Asks the API server whose a bearer token is."""

from moorage.model.errors import MoorageError, Reason
from moorage_k8s.client.api import Api, ApiError, Resource

_REVIEWS = Resource("authentication.k8s.io", ("v1",), "tokenreviews", "TokenReview")


async def review(api: Api, token: str) -> tuple[str, tuple[str, ...]] | None:
    """The user's name and groups, or None if Kubernetes does not know the token."""
    try:
        answer = await api.call("POST", _REVIEWS.path(), {"spec": {"token": token}})
    except ApiError as error:
        # Its message is left out, since a proxy may quote the request.
        cause = f"answered {error.status}" if error.status else "cannot be reached"
        raise MoorageError(Reason.UNAVAILABLE, f"the token cannot be checked: the API server {cause}.") from None
    status = answer.get("status", {})
    if not status.get("authenticated"):
        return None
    return status["user"]["username"], tuple(status["user"].get("groups", ()))
