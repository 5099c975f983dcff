"""The server's process: its port, its heap and its signals."""

from __future__ import annotations

import ctypes
import os
import platform
import signal
import socket

import uvicorn
from fastapi import FastAPI

from ..errors import UsageError, describe

IDLE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so none is closed as they reuse it."""
READ_SECONDS = 30
"""How long a client may leave its reply unread. It would otherwise hold up a shutdown."""
_M_ARENA_MAX = -8


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_config=None, timeout_keep_alive=IDLE_SECONDS))

    def handle_exit(self, sig: int, frame: object) -> None:
        """Finish the requests and return, where uvicorn would raise the signal again.

        A Ctrl-C after this one kills the process.
        """
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def share_one_heap() -> None:
    """Call it before threads start. glibc would give them up to eight heaps for each core.

    Each heap keeps the scratch memory of the largest step that it has seen, and the decoder's
    thread comes and goes. So memory would creep up for thousands of requests.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def listen(host: str, port: int) -> socket.socket:
    """Take the port before the model loads. Clients that come early wait for it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port} ({describe(error)}). "
            "Give another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens wait for an ACK
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * READ_SECONDS))
    return listener
