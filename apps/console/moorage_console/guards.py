"""Keeps other sites from acting through a visitor's browser, or reading through it."""

from urllib.parse import urlsplit

from aiohttp import web

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.addresses import is_loopback

HEADERS = {
    # Bars and tiles carry their sizes and colours as styles.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def check_origin(request: web.Request) -> None:
    """A browser sends at least one of these headers with a POST, and no page can forge them."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    own = site == "same-origin" if site else origin is None or origin.partition("://")[2] == request.host
    if not own:
        raise MoorageError(
            Reason.FORBIDDEN, "Another site sent this request. Make the change on the console's own page."
        )


def check_host(request: web.Request) -> None:
    """Any site can point a name of its own at 127.0.0.1, and would then count as the same origin."""
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
    except ValueError:
        host = ""
    if not is_loopback(host):
        message = "A console with no access file answers only to localhost. Use that name, or start it with --access."
        raise MoorageError(Reason.FORBIDDEN, message)
