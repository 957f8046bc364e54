"""Runs the simulator on a port, in a thread of its own."""

import asyncio
import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from trilemma.errors import InputError
from trilemma.net.server import Call, serve
from trilemma.sim.faults import Faults
from trilemma.sim.service import Served, Service
from trilemma.twin.model import Twin
from trilemma.twin.stored import Server


@contextlib.contextmanager
def simulator(
    twin: Twin,
    faults: Faults,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    log: Path | None = None,
    server: Server | None = None,
) -> Iterator[str]:
    """Gives its URL. It answers from that moment on."""
    with _log_to(log) as write, hosted(Service(twin, server or Server(), faults, write).handle, host, port) as url:
        yield url


@contextlib.contextmanager
def hosted(handle: Callable[[Call], None], host: str = "127.0.0.1", port: int = 0) -> Iterator[str]:
    with _listen(host, port) as listener, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop, stop = runner.get_loop(), asyncio.Event()
        work = serve(listener, handle, stop)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=loop.run_until_complete, args=[work], daemon=True)
        thread.start()
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if code and code > 0 else "not an address of this machine"
        raise InputError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None


@contextlib.contextmanager
def _log_to(path: Path | None) -> Iterator[Callable[[Served], None]]:
    if path is None:
        yield lambda _: None
        return
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise InputError(f"--log: cannot write to {path}: {error.strerror}") from None

    def write(line: Served) -> None:
        try:
            if not file.closed:
                file.write(msgspec.json.encode(line) + b"\n")
        except OSError as error:
            file.close()
            print(f"warning: the log ends here: cannot write to {path}: {error.strerror}", file=sys.stderr)

    with file:
        yield write
