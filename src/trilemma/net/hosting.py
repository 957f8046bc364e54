"""Runs the small server on a port, in a thread of its own."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator

from trilemma.errors import InputError
from trilemma.net.server import Call, serve


@contextlib.contextmanager
def serving(listener: socket.socket, handle: Callable[[Call], None]) -> Iterator[str]:
    """Gives its URL, and closes the listener at the end."""
    host, port = listener.getsockname()[:2]
    with listener, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop, stop = runner.get_loop(), asyncio.Event()
        work = serve(listener, handle, stop)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        thread = threading.Thread(target=loop.run_until_complete, args=[work], daemon=True)
        thread.start()
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


def listen(host: str = "127.0.0.1", port: int = 0, flags: str = "port") -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if code and code > 0 else "not an address of this machine"
        raise InputError(f"cannot listen on {host}:{port}: {cause}; choose another {flags}") from None
