"""Runs a gateway until a signal stops it."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from trilemma.errors import needs_extra
from trilemma.gateway.keys import read_keys
from trilemma.gateway.setup import Loaded, Setup
from trilemma.jobs.serving.assistants import notes_on
from trilemma.load.http_worker import raise_file_limit
from trilemma.net.hosting import listen
from trilemma.net.url import Url
from trilemma.units import counted

with needs_extra("gateway", "The gateway"):
    import uvloop

    from trilemma.gateway.crew import quieten_the_collector
    from trilemma.gateway.front.worker import BACKLOG, server_context
    from trilemma.gateway.hub import Hub


def check(setup: Setup) -> Iterator[str]:
    """What its operator should know before it starts."""
    server_context(setup.server)
    holders = {key.tenant for key in read_keys(Path(setup.keys))} if setup.keys else set()
    for pool in setup.pools:
        slots = "adaptive slots" if pool.adapts else counted(pool.slots, "slot") if pool.slots else "no limit on slots"
        yield f"Pool {pool.name}: {counted(len(pool.backends), 'back end')}, rank {pool.rank}, {slots}."
    for assistant in setup.assistants.values():
        yield from notes_on(assistant)
        bare = (own for own in assistant.answering_models if assistant.guards and not setup.assistant_of(own, "chat"))
        if model := next((own for own in bare if any(tenant.may_use(own) for tenant in setup.tenants.values())), None):
            yield f"A client can ask {model} itself, past those guards; to stop that, give each tenant its models."
    if not setup.needs_keys:
        yield "It has no tenants, so it needs no key." + " Anyone who reaches it can use it." * (
            not setup.server.is_loopback
        )
    elif lacking := [name for name in setup.tenants if name not in holders]:
        yield f"No key exists yet for {', '.join(lacking[:10])}; make one with `trilemma keys create`."
    if setup.recording:
        yield f"Runs go to {setup.recording.folder}."


def serve(
    loaded: Loaded, load_again: Callable[[], Loaded], say: Callable[[str], None], tell: Callable[[str], None]
) -> None:
    """`tell` gets its URL, once it serves."""
    raise_file_limit()
    server = loaded.setup.server
    with listen(server.host, server.port, "--host or --port") as listener:
        listener.listen(BACKLOG)
        uvloop.run(_serve(Hub(loaded, load_again, say), listener, tell))


async def _serve(hub: Hub, listener: socket.socket, tell: Callable[[str], None]) -> None:
    loop, url = asyncio.get_running_loop(), Url(bool(hub.setup.server.tls_cert), *listener.getsockname()[:2])
    for number, act in ((signal.SIGINT, hub.stop), (signal.SIGTERM, hub.stop), (signal.SIGHUP, hub.reload)):
        loop.add_signal_handler(number, act)
    serving = asyncio.create_task(hub.is_serving.wait())
    serving.add_done_callback(lambda done: None if done.cancelled() else tell(url.origin))
    quieten_the_collector()
    await hub.run(listener)
