"""The address of Dask's dashboard, and its token. A machine's other users can reach even the loopback interface."""

import errno
import logging
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from typing import TYPE_CHECKING, NamedTuple

from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.netutil import bind_sockets
from tornado.routing import Router, URLSpec
from tornado.web import Application, RequestHandler

from dhbow.errors import InputError

if TYPE_CHECKING:
    from distributed import Scheduler

_LOOPBACK_HOST = "127.0.0.1"
_MAX_PORT = 65535
_ADDRESS_PATTERN = re.compile(r"((\[(?P<ipv6_host>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]*)):)?(?P<port>\d{1,5})", re.ASCII)

log = logging.getLogger("dhbow")


class _LoginHandler(RequestHandler):
    """Exchanges the token in the link for a cookie, and rejects every other request."""

    def initialize(self, token: str, cookie_name: str) -> None:
        self._token = token
        self._cookie_name = cookie_name

    def prepare(self) -> None:
        if secrets.compare_digest(self.get_query_argument("token", "").encode(), self._token.encode()):
            self.set_cookie(self._cookie_name, self._token, httponly=True, samesite="Lax")
            self.redirect("status")
        else:
            self.set_status(403)
            self.finish("Open the dashboard with the link that dhbow printed, including its token.")

    def log_exception(self, *_: object) -> None:
        """Keep other users' malformed requests out of the job's output."""


class _TokenRouter(Router):
    """Routes a request to the dashboard if its cookie has the token, and otherwise to `_LoginHandler`."""

    def __init__(self, dashboard: Router, token: str, cookie_name: str) -> None:
        self._dashboard = dashboard
        self._token = token
        self._cookie_name = cookie_name
        login_route = URLSpec(".*", _LoginHandler, {"token": token, "cookie_name": cookie_name})
        self._login = Application([login_route], log_function=lambda handler: None)

    def find_handler(self, request: HTTPServerRequest, **kwargs: object) -> HTTPMessageDelegate | None:
        cookie = request.cookies.get(self._cookie_name)
        is_authorized = cookie is not None and secrets.compare_digest(cookie.value.encode(), self._token.encode())
        router = self._dashboard if is_authorized else self._login
        return router.find_handler(request, **kwargs)


class DashboardListener(NamedTuple):
    """Bound sockets that accept no request until `protect_dashboard` serves them."""

    sockets: list[socket.socket]
    link_host: str
    port: int


def _parse_address(address: str | int) -> tuple[str, int]:
    """Return the host and the port. Unlike in Dask, an omitted host is the loopback interface."""
    match = _ADDRESS_PATTERN.fullmatch(str(address))
    if match is None or int(match["port"]) > _MAX_PORT:
        raise InputError(
            f"`dashboard_address={address!r}` must be PORT or HOST:PORT with a port from 0 to {_MAX_PORT}, "
            "such as 8787, 127.0.0.1:8787 or [::1]:8787."
        )
    return match["host"] or match["ipv6_host"] or _LOOPBACK_HOST, int(match["port"])


def _format_link_host(host: str, bound_ip: str) -> str:
    if ip_address(bound_ip).is_unspecified:  # all interfaces
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host


@contextmanager
def bind_dashboard_address(address: str | int) -> Iterator[DashboardListener]:
    """Reserve `address` within the block. Raise InputError if it is unavailable: Dask would select another port."""
    host, port = _parse_address(address)
    try:
        sockets = bind_sockets(port, host)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        is_occupied = getattr(error, "errno", None) == errno.EADDRINUSE
        hint = "Choose another port, or 0 for a free one." if is_occupied else "Choose an address of this machine."
        raise InputError(f"Cannot listen on `dashboard_address={address!r}`: {cause}. {hint}") from None
    with ExitStack() as stack:
        for bound_socket in sockets:
            stack.enter_context(bound_socket)
        if not sockets:  # Tornado skips an address family that the machine lacks
            raise InputError(f"Cannot listen on `dashboard_address={address!r}`: this machine has no such address.")
        bound_ip, bound_port, *_ = sockets[0].getsockname()
        if not ip_address(bound_ip).is_loopback:
            log.warning("Other machines can reach the dashboard, and plain HTTP does not encrypt its token.")
        yield DashboardListener(sockets, _format_link_host(host, bound_ip), bound_port)


def protect_dashboard(scheduler: Scheduler, listener: DashboardListener | None = None) -> str:
    """Make all HTTP routes of a scheduler in this process require a new token, and then also serve them on `listener`.

    Return a value for Dask's `distributed.dashboard.link` that includes the token.
    """
    token = secrets.token_urlsafe(16)
    server = scheduler.http_server
    server.request_callback = _TokenRouter(server.request_callback, token, f"dhbow-{server.port}")
    if listener is None:
        return f"{{scheme}}://{_LOOPBACK_HOST}:{{port}}/status?token={token}"
    scheduler.loop.add_callback(server.add_sockets, listener.sockets)
    return f"{{scheme}}://{listener.link_host}:{listener.port}/status?token={token}"
