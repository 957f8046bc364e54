"""The messages between the coordinator and its workers, and the channel that carries them.

The coordinator sends a worker its `WorkerSetup`, then `Assignment`s of requests, `StartRun` once every worker is ready,
renewed `Credentials`, and `StopRun` at the end. A worker sends only `WorkerReport`s. The messages hold secrets, so they
travel only over these channels and are never stored.
"""

import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec

from trilemma.net.poller import Poller
from trilemma.net.url import ServerRoute, Url
from trilemma.protocols.apis import Dialect
from trilemma.records.manifest import Window
from trilemma.workload.requests import PlannedRequest

_LENGTH_PREFIX = struct.Struct("!Q")
_READ_BYTES = 2**18


class HttpCallOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that a worker applies to each request. Each is copied from its namesake in `EndpointSettings`."""

    # No field has a default, so that one without a namesake is an error.
    retries: int
    max_reply: int  # in bytes


class HttpCallConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How every HTTP request of a run is made."""

    route: ServerRoute
    headers: dict[str, str] = {}
    destinations: list[tuple[Url, Dialect]]  # one for each segment
    secrets: list[str] = []  # hidden in any text from the server that is stored
    options: HttpCallOptions = HttpCallOptions(retries=0, max_reply=64 * 10**6)
    uses_clock_timestamps: bool = False  # time replies by the clock, and not by the kernel's receive timestamps
    sends_traceparent: bool = False  # give each request a traceparent header


class WorkerSetup(msgspec.Struct, kw_only=True, tag=True):
    """The first message to a worker, with all that stays the same during the run."""

    worker: int = 0
    calls: HttpCallConfig | None  # None if a function is measured
    window: Window
    timeout_s: float
    segments: list[str | None]  # their names
    prompt_seed: int
    salt: str  # differs in each run, so that no cache has seen its prompts
    words: list[str] | None = None  # for synthetic prompts, in place of the default words
    sends_history: bool = True  # if not, a task's later calls carry only their new message
    cold: bool = False  # the requests are cold-start probes
    keeps_text: bool = False


class Assignment(msgspec.Struct, tag=True):
    """More requests for a worker to send, with its current limits."""

    requests: list[PlannedRequest]
    slots: int | None = None  # how many it may have in flight
    quota: int | None = None  # how many measured requests it may start in all
    is_only_worker: bool = False  # it is the only worker
    window: Window | None = None  # if the window has moved


class StartRun(msgspec.Struct, tag=True):
    """Gives the moment at which the run begins, as a reading of the worker's `perf_counter_ns`."""

    origin_ns: int


class StopRun(msgspec.Struct, tag=True):
    """Tells a worker to send nothing more, and to cancel what is still in flight after the grace period."""

    grace_s: float


class Credentials(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Credentials that expire: headers, or an AWS key to sign with. They are sent again each time they are renewed."""

    headers: dict[str, str] = {}
    aws_key_id: str | None = None
    aws_secret: str | None = None
    aws_token: str | None = None
    aws_region: str | None = None

    def secrets(self) -> list[str]:
        """Returns the strings to hide in any output."""
        bearer_token = self.headers.get("authorization", "").rpartition(" ")[2]
        return list(filter(None, (bearer_token, self.aws_key_id, self.aws_secret, self.aws_token)))


CoordinatorMessage = WorkerSetup | Assignment | Credentials | StartRun | StopRun


class ReportedAnswer(msgspec.Struct, gc=False):
    """The text of a reply. It is reported for a golden set's cases, and for every call under --keep-text."""

    index: int
    segment: str | None
    case: int | None  # its number in the golden set, if this answer is to be scored
    text: str
    failed: bool
    truncated: bool
    prompt: Any = None  # only under --keep-text
    task_position: dict[str, int | None] = {}  # its turn, step and branch in a task


class WorkerReport(msgspec.Struct, kw_only=True):
    """A worker's heartbeat, with the records and answers since the last one. Its counts are totals so far."""

    now_s: float = 0.0
    cpu_s: float = 0.0
    records: bytes = b""  # JSON lines, ready for the run's folder
    answers: list[ReportedAnswer] = []
    assignments_received: int = 0  # the assignments that it has received
    in_flight: int = 0
    slots_used: int = 0
    oldest_start_s: float | None = None  # of the calls in flight
    measured_started: int = 0
    measured_open: int = 0
    stamped_replies: int = 0  # those that were timed by the kernel's timestamps
    unstamped_replies: int = 0
    clock_steps: int = 0
    simulated: bool = False  # a reply came from the simulator
    is_final: bool = False


class WorkerChannel:
    """Carries length-prefixed messages over a local socket. Sending never blocks, so neither side stalls the other."""

    urgent = False  # for the poller, which reads urgent sockets first

    def __init__(
        self, sock: socket.socket, poller: Poller, incoming_type: Any, on_message: Callable[[Any], None]
    ) -> None:
        self._socket = sock
        self._poller = poller
        self._on_message = on_message
        self._decode = msgspec.msgpack.Decoder(incoming_type).decode
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._waiting_to_write = False
        self.closed = False
        sock.setblocking(False)
        poller.watch(sock.fileno(), self)

    @property
    def flushed(self) -> bool:
        """Whether nothing is left to write."""
        return self.closed or not self._outgoing

    def send(self, message: msgspec.Struct) -> None:
        """Queues a message, and writes what the socket takes at once."""
        if not self.closed:
            body = msgspec.msgpack.encode(message)
            self._outgoing += _LENGTH_PREFIX.pack(len(body)) + body
            self.write()

    def write(self) -> None:
        """Writes queued bytes, and has the poller call again if any are left."""
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # the other side is gone; `read` sees that after its last messages
        has_more = bool(self._outgoing)
        if has_more != self._waiting_to_write:
            self._waiting_to_write = has_more
            self._poller.watch(self._socket.fileno(), self, writing=has_more)

    def read(self) -> None:
        """Reads from the socket, and passes on each complete message."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        self._incoming += data
        while len(self._incoming) >= _LENGTH_PREFIX.size:
            end = _LENGTH_PREFIX.size + _LENGTH_PREFIX.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            message = self._decode(self._incoming[_LENGTH_PREFIX.size : end])
            del self._incoming[:end]
            self._on_message(message)

    def close(self) -> None:
        """Closes the socket. It may be called again."""
        if not self.closed:
            self.closed = True
            self._poller.forget(self._socket.fileno())
            self._socket.close()


def build_signer(credentials: Credentials, server: Url) -> Callable[[bytes], bytes]:
    """Returns a function that adds the credentials to an encoded request, just before its clock starts."""
    if credentials.aws_key_id is None:
        return lambda request: _insert_headers(request, credentials.headers)
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials as AwsCredentials

    aws_credentials = AwsCredentials(credentials.aws_key_id, credentials.aws_secret, credentials.aws_token)
    auth = SigV4Auth(aws_credentials, "bedrock", credentials.aws_region)

    def sign(request: bytes) -> bytes:
        headers, _, body = request.partition(b"\r\n\r\n")
        target = headers.split(b" ", 2)[1].decode().removeprefix(server.origin)  # a proxy is sent the whole URL
        signed = AWSRequest("POST", server.origin + target, data=body)
        auth.add_auth(signed)
        return _insert_headers(request, dict(signed.headers.items()))

    return sign


def _insert_headers(request: bytes, headers: dict[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return request.replace(b"\r\n", b"\r\n" + lines.encode(), 1)
