"""A connection to a Ray cluster that is already running, and work on its nodes. It never starts a cluster."""

import contextlib
import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from trilemma.errors import GeneratorError, InputError, needs_extra
from trilemma.text import quote
from trilemma.version import __version__

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
with needs_extra("ray", "--ray"):
    import ray
    from ray.exceptions import RayError

T = TypeVar("T")
R = TypeVar("R")
_CONNECT_S, _RETRIES = 5.0, 3
_FIX = "install the same Trilemma on every node, with pip install '.[ray]'"
_LOST_SERVER = "Starting Ray client server failed"
_connected: list[str] = []


class Node(NamedTuple):
    id: str
    address: str
    cores: int


def connect(address: str) -> None:
    """A process has one connection. One that its own program made is used as it is, for `auto`."""
    if ray.is_initialized():
        if address not in ("auto", *_connected):
            raise InputError("--ray: this process is connected to a cluster already; give auto to use that")
        return
    if address != "auto":
        _knock(address)
    try:
        with _signals_kept(), contextlib.redirect_stdout(sys.stderr):
            _join(address)
    except Exception as error:  # Ray raises nothing narrower
        hint = "" if address.startswith("ray://") else " Run this on one of its nodes, or give ray://HOST:10001."
        if _LOST_SERVER in str(error):
            hint = " Start the head with GRPC_ENABLE_FORK_SUPPORT=0, or run this on one of its nodes."
        raise InputError(f"--ray: cannot join the cluster at {address}: {quote(str(error))}{hint}") from None
    _connected[:] = [address]


def nodes() -> list[Node]:
    """Those that are alive and offer CPUs. So a head that was started with --num-cpus=0 only conducts."""
    found = [
        Node(own["NodeID"], own["NodeManagerAddress"], int(own["Resources"].get("CPU", 0)))
        for own in ray.nodes()  # type: ignore[no-untyped-call]
        if own["Alive"]
    ]
    if not (found := sorted((own for own in found if own.cores), key=lambda own: own.address)):
        raise GeneratorError("--ray: no node of the cluster offers a CPU; add one with `ray start --address`")
    return found


def mapped(work: Callable[[T], R], items: Sequence[T], most: int | None) -> Iterator[R]:
    """In order, with at most so many at once. What a lost node had in hand is done again elsewhere."""
    room = most or 2 * sum(own.cores for own in nodes())
    task: Any = ray.remote(_checked).options(num_cpus=1, max_retries=_RETRIES)
    shared, pending, done = ray.put(work), dict[Any, int](), dict[int, R]()
    try:
        for wanted in range(len(items)):
            while wanted not in done:
                while len(pending) < room and (number := wanted + len(done) + len(pending)) < len(items):
                    pending[task.remote(shared, items[number], __version__)] = number
                for ready in ray.wait(list(pending))[0]:
                    done[pending.pop(ready)] = ray.get(ready)
            yield done.pop(wanted)
    except RayError as error:
        raise failure_of(error) from None
    finally:
        for own in pending:
            ray.cancel(own, force=True)


def failure_of(error: Exception, node: str = "a node") -> GeneratorError:
    if "No module named" in str(error) or "ImportError" in str(error) or "runs Trilemma" in str(error):
        return GeneratorError(f"--ray: {node} cannot run this Trilemma, {__version__}; {_FIX}")
    return GeneratorError(f"--ray: the work on {node} failed: {quote(str(error).strip().rpartition(chr(10))[2])}")


def check_version(theirs: str) -> None:
    if theirs != __version__:
        raise GeneratorError(f"--ray: a node runs Trilemma {theirs}, and another {__version__}; {_FIX}")


def _checked(work: Callable[[T], R], item: T, version: str) -> R:
    check_version(version)
    return work(item)


def _join(address: str) -> None:
    """The process that a head forks for a ray:// client dies at birth now and then, from a race in gRPC."""
    for left in reversed(range(1 + _RETRIES)):
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            return
        except ConnectionError as error:
            if not left or _LOST_SERVER not in str(error):
                raise


def _knock(address: str) -> None:
    """Ray itself would try for minutes."""
    host, _, port = re.sub("^ray://", "", address).rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except OSError as error:
        cause = error.strerror or "it did not answer in time"
        raise InputError(f"--ray: cannot reach {address}: {cause}; give the address that `ray start` printed") from None


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    """Ray's own handler would exit on SIGTERM, and lose what was measured."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)
