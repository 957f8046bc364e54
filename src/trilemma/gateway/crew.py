"""A gateway's workers: one in the dispatcher's own process, or several processes that share its listening socket."""

import asyncio
import gc
import signal
import socket
import sys
from functools import partial
from typing import Protocol

import uvloop

from trilemma.gateway.front.worker import Worker
from trilemma.gateway.links import DirectLink, SocketLink
from trilemma.gateway.messages import Configure, Drain, Order, Report, ToWorker
from trilemma.gateway.setup import Setup

_RESPAWN_S = 0.5


class Employer(Protocol):
    setup: Setup
    is_stopping: bool
    is_serving: asyncio.Event

    def receive(self, worker: ToWorker, report: Report) -> None: ...

    def enrol(self, worker: ToWorker) -> None: ...

    def dismiss(self, worker: ToWorker) -> None: ...

    def say(self, text: str) -> None: ...


async def work_here(employer: Employer, listener: socket.socket) -> None:
    link = DirectLink(employer.receive)
    worker = Worker(employer.setup, link.send)
    link.obey = worker.obey
    employer.enrol(link)
    await worker.serve(listener.dup())
    employer.dismiss(link)


async def work_elsewhere(employer: Employer, listener: socket.socket) -> None:
    """One process at a time. One that dies is replaced."""
    while not employer.is_stopping:
        ours, theirs = socket.socketpair()
        with theirs:
            fds = theirs.fileno(), listener.fileno()
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, *map(str, fds), pass_fds=fds
            )
        link = SocketLink(Report)
        link.take = partial(employer.receive, link)
        await _connect(link, ours)
        employer.enrol(link)
        await link.closed.wait()
        employer.dismiss(link)
        code = await process.wait()
        if not employer.is_serving.is_set() and not employer.is_stopping:
            raise RuntimeError(f"a worker could not start, and ended with exit code {code}")
        if not employer.is_stopping:
            employer.say(f"A worker died, with exit code {code}. Its requests are lost, and another takes its place.")
            await asyncio.sleep(_RESPAWN_S)


def quieten_the_collector() -> None:
    """A request makes no cycles, and a full collection over thousands of streams would stall them all."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


async def _connect(link: SocketLink, sock: socket.socket) -> None:
    await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=sock)


async def _work(channel: socket.socket, listener: socket.socket) -> None:
    """If the dispatcher dies, replies that are under way still end."""
    orders, link = asyncio.Queue[Order](), SocketLink(Order)
    link.take = orders.put_nowait
    await _connect(link, channel)
    orphaned, first = asyncio.create_task(link.closed.wait()), asyncio.create_task(orders.get())
    await asyncio.wait([orphaned, first], return_when=asyncio.FIRST_COMPLETED)
    if orphaned.done() or not isinstance(order := first.result(), Configure):
        return
    worker = Worker(order.setup, link.tell)
    while not orders.empty():
        worker.obey(orders.get_nowait())
    link.take = worker.obey
    orphaned.add_done_callback(lambda _: worker.obey(Drain()))
    quieten_the_collector()
    await worker.serve(listener)
    link.transport.close()
    await link.closed.wait()


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the dispatcher says when to stop
        signal.signal(number, signal.SIG_IGN)
    uvloop.run(_work(*(socket.socket(fileno=int(own)) for own in sys.argv[1:])))
