"""Runs workers, or other work, on the nodes of a Ray cluster. It joins a running cluster, and never starts one.

The coordinator assigns one stream of requests, as it does on one machine, and each node is told the run's start on its
own clock. A request is timed wholly on its node, so an error in that start can shift an arrival and never a latency.

On each node a `NodeAgent` starts the usual worker process and relays its channel. Ray's threads would delay a read, so
they stay out of the process that does the timing.
"""

import contextlib
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from trilemma import __version__
from trilemma.errors import GeneratorError, InputError, needs_extra
from trilemma.loadgen.coordinator import EndWorker, start_worker_process
from trilemma.loadgen.distributor import estimate_workers, max_useful_workers
from trilemma.loadgen.messages import WorkerSetup
from trilemma.records.manifest import Manifest, NodeEntry, Notice
from trilemma.text import quote
from trilemma.units import counted, format_ms
from trilemma.workload.traffic import Traffic

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
with needs_extra("ray", "--ray"):
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

T = TypeVar("T")
R = TypeVar("R")

START_DELAY_NS = 300 * 10**6  # the time for the start of the run to reach every node
_CONNECT_TIMEOUT_S = 5.0
_NODE_TIMEOUT_S = 5.0  # a node that does not answer within this is lost
_AGENT_START_TIMEOUT_S = 60.0
_AGENT_POLL_S = 0.5
_RETRIES = 3
_CLOCK_SAMPLES = 30
_MAX_CLOCK_ERROR_MS = 5.0
_WORKER_HEADROOM = 2  # no worker can join during the run, so there are twice as many as the load should need
_RELAY_BYTES = 2**22
_INSTALL_ADVICE = "install the same Trilemma on every node, with pip install '.[ray]'"
_CLIENT_SERVER_DIED = "Starting Ray client server failed"
_joined_addresses: list[str] = []


class ClusterNode(NamedTuple):
    """One machine of the cluster."""

    id: str
    address: str
    cores: int


def connect(address: str) -> None:
    """Joins the cluster. A process has one connection, and `auto` uses the one that its program has made."""
    if ray.is_initialized():
        if address not in ("auto", *_joined_addresses):
            raise InputError("--ray: this process is connected to a cluster already; give auto to use that")
        return
    if address != "auto":
        _check_reachable(address)
    try:
        with _keeping_sigterm_handler(), contextlib.redirect_stdout(sys.stderr):
            _init_ray(address)
    except Exception as error:  # Ray raises nothing narrower
        if _CLIENT_SERVER_DIED in str(error):
            hint = " Start the head with GRPC_ENABLE_FORK_SUPPORT=0, or run this on one of its nodes."
        elif address.startswith("ray://"):
            hint = ""
        else:
            hint = " Run this on one of its nodes, or give ray://HOST:10001."
        raise InputError(f"--ray: cannot join the cluster at {address}: {quote(str(error))}{hint}") from None
    _joined_addresses[:] = [address]


def list_nodes() -> list[ClusterNode]:
    """Returns the living nodes that offer CPUs. So a head that was started with --num-cpus=0 only coordinates."""
    nodes = []
    for entry in ray.nodes():  # type: ignore[no-untyped-call]
        cores = int(entry["Resources"].get("CPU", 0)) if entry["Alive"] else 0
        if cores:
            nodes.append(ClusterNode(entry["NodeID"], entry["NodeManagerAddress"], cores))
    if not nodes:
        raise GeneratorError("--ray: no node of the cluster offers a CPU; add one with `ray start --address`")
    return sorted(nodes, key=lambda node: node.address)


def map_on_cluster(function: Callable[[T], R], items: Sequence[T], max_pending: int | None) -> Iterator[R]:
    """Yields a function's result for each item, in order. The work of a node that is lost is done again elsewhere."""
    max_pending = max_pending or 2 * sum(node.cores for node in list_nodes())
    remote_call: Any = ray.remote(_call_with_same_version).options(num_cpus=1, max_retries=_RETRIES)
    shared_function = ray.put(function)
    pending: dict[Any, int] = {}  # each item's number, by Ray's reference to its result
    results: dict[int, R] = {}
    submitted = 0
    try:
        for number in range(len(items)):
            while number not in results:
                while len(pending) < max_pending and submitted < len(items):
                    pending[remote_call.remote(shared_function, items[submitted], __version__)] = submitted
                    submitted += 1
                finished, _ = ray.wait(list(pending))
                for reference in finished:
                    results[pending.pop(reference)] = ray.get(reference)
            yield results.pop(number)
    except RayError as error:
        raise _translate_ray_error(error) from None
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)


class ClockOffset(NamedTuple):
    """A node's clocks less this machine's. The truth is within `error_ns`, whichever way the network's delay lay."""

    monotonic_ns: int
    wall_ns: int
    error_ns: int


def measure_clock_offset(
    read_node_clocks: Callable[[], tuple[int, int]],
    samples: int = _CLOCK_SAMPLES,
    clock: Callable[[], int] = time.perf_counter_ns,
) -> ClockOffset:
    """Returns a node's offset. Each reading lies between a request and its reply, so together they bound the offset."""
    low = -(2**63)
    high = 2**63
    node_wall_lead = 0
    for _ in range(samples):
        sent_at = clock()
        node_monotonic, node_wall = read_node_clocks()
        received_at = clock()
        low = max(low, node_monotonic - received_at)
        high = min(high, node_monotonic - sent_at)
        node_wall_lead = node_wall - node_monotonic
    middle = (low + high) // 2
    local_wall_lead = time.time_ns() - clock()
    return ClockOffset(middle, middle + node_wall_lead - local_wall_lead, abs(high - low) // 2)


class RayWorkerPool:
    """A run's workers on a cluster. Creating it joins the cluster, and spreads the workers evenly over the nodes."""

    def __init__(self, address: str, traffic: Traffic, workers: int | None, setup: WorkerSetup) -> None:
        connect(address)
        assert setup.calls is not None
        self._route = setup.calls.route
        nodes = list_nodes()
        node_of_each_core = []
        for core in range(max(node.cores for node in nodes)):
            node_of_each_core += [node for node in nodes if core < node.cores]
        self._cores = len(node_of_each_core)
        if workers and workers > self._cores:
            raise InputError(f"--workers is {workers:,}, and the cluster has {counted(self._cores, 'CPU')}")
        count = workers or max_useful_workers(traffic, max(len(nodes), _WORKER_HEADROOM * estimate_workers(traffic)))
        count = min(count, traffic.concurrency or traffic.max_in_flight or count)
        self._worker_nodes = node_of_each_core[:count]

        peer = self._route.proxy or self._route.url
        if peer.is_loopback and not all(_is_this_machine(node.address) for node in self._worker_nodes):
            raise InputError("--ray: on another node, a loopback address is that node; give one that all of them reach")
        self._agents: list[Any] = []  # by worker
        self._offsets: dict[ClusterNode, ClockOffset] = {}
        self._entries: dict[ClusterNode, NodeEntry] = {}

    @property
    def workers(self) -> int:
        """The number of workers."""
        return len(self._worker_nodes)

    @contextlib.contextmanager
    def running(self, manifest: Manifest) -> Iterator[None]:
        """Keeps an agent for each worker alive. The nodes' clocks are measured before the run, and again after it."""
        remote_agent: Any = ray.remote(NodeAgent)
        self._agents = []
        for node in self._worker_nodes:
            on_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
            self._agents.append(
                remote_agent.options(num_cpus=1, max_concurrency=4, scheduling_strategy=on_node).remote()
            )
        try:
            self._wait_for_agents()
            for node in dict.fromkeys(self._worker_nodes):
                offset = self._measure_offset(node)
                self._offsets[node] = offset
                self._entries[node] = NodeEntry(
                    address=node.address,
                    workers=[number for number, worker_node in enumerate(self._worker_nodes) if worker_node == node],
                    clock_offset_ms=round(offset.wall_ns / 1e6, 3),
                    clock_error_ms=round(offset.error_ns / 1e6, 3),
                )
            manifest.generator.nodes = list(self._entries.values())
            manifest.generator.cores = self._cores
            yield
            self._check_clock_drift(manifest)
        finally:
            for agent in self._agents:
                ray.kill(agent)

    def start_worker(self, channel: socket.socket, setup: WorkerSetup) -> EndWorker:
        """Starts a worker on its node, and relays its end of the channel."""
        node = self._worker_nodes[setup.worker]
        relay = _AgentRelay(self._agents[setup.worker], channel, setup)

        def end() -> str:
            cause = relay.wait_for_end()
            if cause is not None:
                return f"on {node.address} {cause}"
            self._entries[node].lost = True
            return f"was lost with its node, {node.address}, up to {_NODE_TIMEOUT_S:g} s earlier, and its load with it"

        return end

    def clock_offset_ns(self, worker: int) -> int:
        """Returns a worker's monotonic clock less this machine's."""
        return self._offsets[self._worker_nodes[worker]].monotonic_ns

    def _wait_for_agents(self) -> None:
        deadline_s = time.monotonic() + _AGENT_START_TIMEOUT_S
        ca = self._route.ca
        for node, agent in zip(self._worker_nodes, self._agents, strict=True):
            try:
                _check_version(ray.get(agent.version.remote(), timeout=max(1.0, deadline_s - time.monotonic())))
                if ca and not ray.get(agent.can_read.remote(ca), timeout=_NODE_TIMEOUT_S):
                    raise InputError(f"--ca: {node.address} has no {ca}; give a path that every node has")
            except TimeoutError:
                cause = f"{node.address} had no free CPU within {_AGENT_START_TIMEOUT_S:g} s"
                advice = "stop the other work on the cluster, or lower --workers"
                raise GeneratorError(f"--ray: {cause}; {advice}") from None
            except RayError as error:
                raise _translate_ray_error(error, node.address) from None

    def _measure_offset(self, node: ClusterNode) -> ClockOffset:
        agent = self._agents[self._worker_nodes.index(node)]
        try:
            return measure_clock_offset(lambda: ray.get(agent.read_clocks.remote(), timeout=_NODE_TIMEOUT_S))
        except RayError as error:
            raise _translate_ray_error(error, node.address) from None

    def _check_clock_drift(self, manifest: Manifest) -> None:
        for node, entry in self._entries.items():
            if not entry.lost:
                with contextlib.suppress(GeneratorError):
                    drift_ns = self._measure_offset(node).monotonic_ns - self._offsets[node].monotonic_ns
                    entry.clock_drift_ms = round(drift_ns / 1e6, 3)
        worst = max(self._entries.values(), key=_clock_uncertainty_ms)
        uncertainty_ms = _clock_uncertainty_ms(worst)
        if uncertainty_ms > _MAX_CLOCK_ERROR_MS:
            message = (
                f"The clock of {worst.address} was known only within {format_ms(uncertainty_ms)}, so its requests may "
                "have left that much early or late. Latencies are not affected."
            )
            manifest.notices.append(Notice("clocks_uncertain", message))


def _clock_uncertainty_ms(entry: NodeEntry) -> float:
    return entry.clock_error_ms + abs(entry.clock_drift_ms or 0.0)


class NodeAgent:
    """A Ray actor that starts one worker process on its node, and relays the bytes of that worker's channel."""

    _end_worker: EndWorker | None = None

    def version(self) -> str:
        """Returns the version of Trilemma on this node."""
        return __version__

    def can_read(self, path: str) -> bool:
        """Returns whether a file can be read on this node."""
        return os.access(path, os.R_OK)

    def read_clocks(self) -> tuple[int, int]:
        """Returns the monotonic clock and the wall clock, in nanoseconds."""
        return time.perf_counter_ns(), time.time_ns()

    def start(self, setup: WorkerSetup) -> None:
        """Starts a worker."""
        self._channel, worker_end = socket.socketpair()
        self._end_worker = start_worker_process(worker_end, setup)

    def send(self, data: bytes) -> None:
        """Passes bytes to the worker."""
        with contextlib.suppress(OSError):  # `receive` reports that it is gone
            self._channel.sendall(data)

    def receive(self) -> bytes | str:
        """Returns the bytes that the worker has sent, which may be none. Once it has ended, returns how, as text."""
        readable, _, _ = select.select([self._channel], [], [], _AGENT_POLL_S)
        if not readable:
            return b""
        with contextlib.suppress(OSError):
            if data := self._channel.recv(_RELAY_BYTES):
                return data
        self._channel.close()
        assert self._end_worker is not None
        return self._end_worker()

    def disconnect(self) -> None:
        """Closes the channel, which ends the worker."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)


class _AgentRelay:
    """Two threads that copy bytes between a channel on the coordinator's machine and an agent."""

    def __init__(self, agent: Any, channel: socket.socket, setup: WorkerSetup) -> None:
        self._agent = agent
        self._channel = channel
        self._worker_ending: str | None = None
        self._thread = threading.Thread(target=self._copy_from_agent, args=[setup], daemon=True)
        self._thread.start()

    def wait_for_end(self) -> str | None:
        """Returns how the worker ended, or None if its agent cannot be reached."""
        self._thread.join(2 * _NODE_TIMEOUT_S)
        return self._worker_ending

    def _copy_from_agent(self, setup: WorkerSetup) -> None:
        sender = threading.Thread(target=self._copy_to_agent, daemon=True)
        with self._channel:
            with contextlib.suppress(RayError, ConnectionError):
                ray.get(self._agent.start.remote(setup), timeout=_NODE_TIMEOUT_S)
                sender.start()
                while self._worker_ending is None:
                    received = ray.get(self._agent.receive.remote(), timeout=_NODE_TIMEOUT_S)
                    if isinstance(received, str):
                        self._worker_ending = received
                    else:
                        with contextlib.suppress(OSError):  # the coordinator is done with it, and `sender` says so
                            self._channel.sendall(received)
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
            if self._worker_ending:  # so that the disconnection cannot reach the agent's next worker
                sender.join()

    def _copy_to_agent(self) -> None:
        with contextlib.suppress(RayError, OSError):
            while data := self._channel.recv(_RELAY_BYTES):
                ray.get(self._agent.send.remote(data), timeout=_NODE_TIMEOUT_S)
        with contextlib.suppress(RayError, OSError):
            ray.get(self._agent.disconnect.remote(), timeout=_NODE_TIMEOUT_S)


def _check_reachable(address: str) -> None:
    """Fails at once for an address where nothing listens, which Ray itself would try for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        cause = error.strerror or "it did not answer in time"
        raise InputError(f"--ray: cannot reach {address}: {cause}; give the address that `ray start` printed") from None


def _init_ray(address: str) -> None:
    """Connects with retries, since a race in gRPC sometimes kills the process that a head forks for a ray:// client."""
    for retries_left in reversed(range(1 + _RETRIES)):
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            return
        except ConnectionError as error:
            if not retries_left or _CLIENT_SERVER_DIED not in str(error):
                raise


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Restores the handler of SIGTERM, since Ray's would exit and lose what was measured."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _call_with_same_version(function: Callable[[T], R], item: T, version: str) -> R:
    _check_version(version)
    return function(item)


def _check_version(version: str) -> None:
    if version != __version__:
        raise GeneratorError(f"--ray: a node runs Trilemma {version}, and another {__version__}; {_INSTALL_ADVICE}")


def _translate_ray_error(error: Exception, node: str = "a node") -> GeneratorError:
    """Returns the error to show for a node's exception, which Ray passes on only as text."""
    text = str(error)
    if "No module named" in text or "ImportError" in text or "runs Trilemma" in text:
        return GeneratorError(f"--ray: {node} cannot run this Trilemma, {__version__}; {_INSTALL_ADVICE}")
    last_line = text.strip().rpartition("\n")[2]
    return GeneratorError(f"--ray: the work on {node} failed: {quote(last_line)}")


def _is_this_machine(address: str) -> bool:
    try:
        family = socket.getaddrinfo(address, 0)[0][0]
        socket.create_server((address, 0), family=family).close()
    except OSError:
        return False
    return True
