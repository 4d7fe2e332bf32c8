"""HTTP infrastructure that the annotation server and the prediction server share."""

import logging
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request
from waitress import create_server, wasyncore

from leaqi_torch.errors import LeaqiError

LOOPBACK = ("localhost", "127.0.0.1", "::1")
MAX_CONNECTIONS = 200
"""Below the default limit of 256 open files on macOS."""

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def protect_app(app: Flask, hosts: Collection[str], max_request_bytes: int) -> None:
    """Reject large requests, and those that another site sends through the user's browser."""
    app.config["MAX_CONTENT_LENGTH"] = max_request_bytes
    allowed = {host.lower().strip("[]") for host in (*LOOPBACK, *hosts)}

    @app.before_request
    def check_origin() -> None:
        host, name = request.headers.get("Host", ""), None
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname  # without the port, which a tunnel may change
        if name not in allowed:
            abort(403, "This server does not answer to that name. See --allow-host.")
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            abort(403, "Requests from other sites are refused.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        return response


def bind_socket(host: str, port: int | None, preferred: Sequence[int | None] = ()) -> socket.socket:
    """Without ``port``: the first ``preferred`` port that is free, or else any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in filter(None, preferred if port is None else ()):
        with suppress(OSError, OverflowError):
            return socket.create_server((host, candidate), family=family)
    try:
        return socket.create_server((host, port or 0), family=family)
    except (OSError, OverflowError) as error:
        address = f"{host}, port {port or 'any'} ({error})"
        raise LeaqiError(f"Cannot listen on {address}. Choose another --host or --port.") from None


def list_host_names(host: str, others: Sequence[str]) -> list[str]:
    """The names that a server bound to ``host`` accepts. The first is the one to announce."""
    return [*others, socket.gethostname()] if host in ("0.0.0.0", "::") else [host, *others]


def format_url(name: str, listener: socket.socket) -> str:
    return f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}"


@contextmanager
def open_server(app: Flask, listener: socket.socket, threads: int) -> Iterator[Callable[[], None]]:
    """Yields a function that runs one iteration of the server's event loop."""
    channels: dict[int, Any] = {}
    limits = {"connection_limit": MAX_CONNECTIONS + 8}  # waitress counts its own sockets too
    limits["max_request_body_size"] = app.config["MAX_CONTENT_LENGTH"]
    server = create_server(app, channels, sockets=[listener], threads=threads, **limits)

    def poll() -> None:
        wasyncore.loop(timeout=0.2, map=channels, count=1)
        if len(connections := server.active_channels.values()) > MAX_CONNECTIONS:
            # Idle connections and stalled uploads make way, least recently active first.
            deadline = time.time() - 0.5
            idle = [c for c in connections if not c.requests and c.last_activity < deadline]
            if idle:
                min(idle, key=lambda connection: connection.last_activity).handle_close()

    with ExitStack() as stack:
        stack.callback(wasyncore.close_all, channels)
        stack.callback(server.task_dispatcher.shutdown)
        # A request waits for the GIL after each read and write, by default for 5 ms.
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(0.0005)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        yield poll
