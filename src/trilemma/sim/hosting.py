"""Runs the simulator on a port, in a thread of its own."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from trilemma.errors import InputError
from trilemma.net.server import serve_in_thread
from trilemma.net.sockets import listen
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
    with (
        _log_to(log) as write,
        serve_in_thread(
            listen(host, port, "--host or --port"), Service(twin, server or Server(), faults, write).handle
        ) as url,
    ):
        yield url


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
