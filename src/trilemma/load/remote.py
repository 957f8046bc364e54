"""Workers on the nodes of a Ray cluster.

The conductor deals one stream of arrivals, as it does on one machine, and each node is told the run's start on its own
clock. A request is timed wholly on its node, so an error in that can shift an arrival, and never a latency.
"""

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

from trilemma.errors import GeneratorError, InputError
from trilemma.load import cluster, crew
from trilemma.load.agent import Agent
from trilemma.load.messages import Setup
from trilemma.records.manifest import Manifest, NodeEntry, Notice
from trilemma.units import counted, format_ms
from trilemma.workload.traffic import Traffic

LEAD_NS = 300 * 10**6  # for the word to start to reach every node
LOST_S, _STARTS_S, _DOUBTFUL_MS, _PINGS = 5.0, 60.0, 5.0, 30
_SPARE = 2  # no worker can join in mid-run, so there are twice as many as the load should need


class Offset(NamedTuple):
    """A node's clocks less ours, in ns. The truth is within `error` of it, whichever way the delay lay."""

    monotonic: int
    wall: int
    error: int


def offset_of(
    read: Callable[[], tuple[int, int]], pings: int = _PINGS, now: Callable[[], int] = time.perf_counter_ns
) -> Offset:
    """Each reading was taken between our asking and our hearing, so all of them together bound the offset."""
    low, high, wall_lead = -(2**63), 2**63, 0
    for _ in range(pings):
        asked, (theirs, their_wall), heard = now(), read(), now()
        low, high, wall_lead = max(low, theirs - heard), min(high, theirs - asked), their_wall - theirs
    middle = (low + high) // 2
    return Offset(middle, middle + wall_lead - (time.time_ns() - now()), abs(high - low) // 2)


class Remote:
    """Building one joins the cluster, and chooses each worker's node: one on each, and then in turn."""

    def __init__(self, address: str, traffic: Traffic, workers: int | None, setup: Setup) -> None:
        cluster.connect(address)
        assert setup.calls is not None
        nodes, self._route = cluster.nodes(), setup.calls.route
        places = [node for turn in range(max(own.cores for own in nodes)) for node in nodes if turn < node.cores]
        if workers and workers > len(places):
            raise InputError(f"--workers is {workers:,}, and the cluster has {counted(len(places), 'CPU')}")
        wanted = workers or crew.most_workers(traffic, max(len(nodes), _SPARE * crew.needed_workers(traffic)))
        self._places, self._cores = (
            places[: min(wanted, traffic.concurrency or traffic.max_in_flight or wanted)],
            len(places),
        )
        if (self._route.proxy or self._route.url).is_loopback and any(
            not _is_here(own.address) for own in self._places
        ):
            raise InputError("--ray: on another node, a loopback address is that node; give one that all of them reach")
        self._agents: list[Any] = []
        self._offsets: dict[str, Offset] = {}

    @property
    def workers(self) -> int:
        return len(self._places)

    def offset_ns(self, worker: int) -> int:
        return self._offsets[self._places[worker].id].monotonic

    @contextlib.contextmanager
    def during(self, manifest: Manifest) -> Iterator[None]:
        """The clocks are compared before the run, and again after it."""
        kind: Any = ray.remote(Agent)
        options = {"num_cpus": 1, "max_concurrency": 4}
        self._agents = [
            kind.options(**options, scheduling_strategy=OnNode(own.id, soft=False)).remote() for own in self._places
        ]
        try:
            self._wait_for_the_agents()
            counts, entries = Counter(self._places), []
            for node in counts:
                self._offsets[node.id] = offset = self._offset_on(node)
                entries.append(
                    NodeEntry(
                        address=node.address,
                        workers=[number for number, own in enumerate(self._places) if own == node],
                        clock_offset_ms=round(offset.wall / 1e6, 3),
                        clock_error_ms=round(offset.error / 1e6, 3),
                    )
                )
            self._entries = manifest.generator.nodes = entries
            manifest.generator.cores = self._cores
            yield
            manifest.notices += self._after(list(counts), entries)
        finally:
            for agent in self._agents:
                ray.kill(agent)

    def start(self, channel: socket.socket, setup: Setup) -> crew.Ender:
        node, bridge = self._places[setup.worker], _Bridge(self._agents[setup.worker], channel, setup)

        def end() -> str:
            if (cause := bridge.end()) is None:
                next(own for own in self._entries if setup.worker in own.workers).lost = True
                return f"was lost with its node, {node.address}, up to {LOST_S:g} s earlier, and its load with it"
            return f"on {node.address} {cause}"

        return end

    def _wait_for_the_agents(self) -> None:
        until_s = time.monotonic() + _STARTS_S
        for node, agent in zip(self._places, self._agents, strict=True):
            try:
                cluster.check_version(ray.get(agent.version.remote(), timeout=max(1.0, until_s - time.monotonic())))
                if self._route.ca and not ray.get(agent.has.remote(self._route.ca), timeout=LOST_S):
                    raise InputError(f"--ca: {node.address} has no {self._route.ca}; give a path that every node has")
            except TimeoutError:
                fix = "stop the other work on the cluster, or lower --workers"
                raise GeneratorError(f"--ray: {node.address} had no free CPU within {_STARTS_S:g} s; {fix}") from None
            except RayError as error:
                raise cluster.failure_of(error, node.address) from None

    def _offset_on(self, node: cluster.Node) -> Offset:
        agent = self._agents[self._places.index(node)]
        try:
            return offset_of(lambda: ray.get(agent.clocks.remote(), timeout=LOST_S))
        except RayError as error:
            raise cluster.failure_of(error, node.address) from None

    def _after(self, nodes: list[cluster.Node], entries: list[NodeEntry]) -> Iterator[Notice]:
        for node, entry in zip(nodes, entries, strict=True):
            with contextlib.suppress(GeneratorError):
                if not entry.lost:
                    entry.clock_drift_ms = round(
                        (self._offset_on(node).monotonic - self._offsets[node.id].monotonic) / 1e6, 3
                    )
        worst = max(entries, key=lambda own: own.clock_error_ms + abs(own.clock_drift_ms or 0.0))
        if (doubt_ms := worst.clock_error_ms + abs(worst.clock_drift_ms or 0.0)) > _DOUBTFUL_MS:
            yield Notice(
                "clocks_uncertain",
                f"The clock of {worst.address} was known only within {format_ms(doubt_ms)}, so its requests may have "
                "left that much early or late. Latencies are not affected.",
            )


class _Bridge:
    """Two threads between the conductor's end of a channel and an agent."""

    def __init__(self, agent: Any, channel: socket.socket, setup: Setup) -> None:
        self._agent, self._channel = agent, channel
        self._cause: str | None = None
        self._thread = threading.Thread(target=self._inwards, args=[setup], daemon=True)
        self._thread.start()

    def end(self) -> str | None:
        """How the worker ended. None if its agent can no longer be reached."""
        self._thread.join(2 * LOST_S)
        return self._cause

    def _inwards(self, setup: Setup) -> None:
        outwards = threading.Thread(target=self._outwards, daemon=True)
        with self._channel:
            with contextlib.suppress(RayError, ConnectionError):
                ray.get(self._agent.start.remote(setup), timeout=LOST_S)
                outwards.start()
                while isinstance(said := ray.get(self._agent.receive.remote(), timeout=LOST_S), bytes):
                    with contextlib.suppress(OSError):  # the conductor is done with it, and the agent will be told
                        self._channel.sendall(said)
                self._cause = said
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
            if self._cause:  # so that its hanging up cannot reach the agent's next worker
                outwards.join()

    def _outwards(self) -> None:
        with contextlib.suppress(RayError, OSError):
            while data := self._channel.recv(2**22):
                ray.get(self._agent.send.remote(data), timeout=LOST_S)
        with contextlib.suppress(RayError, OSError):
            ray.get(self._agent.hang_up.remote(), timeout=LOST_S)


def _is_here(address: str) -> bool:
    with contextlib.suppress(OSError), socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0]):
        return True
    return False
