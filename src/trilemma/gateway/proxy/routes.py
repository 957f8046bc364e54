"""The gateway's routes as clients see them: who may use each, and which handler a request gets.

`Router` is the gateway's HTTP server. Model calls go to a `ProxyRequest` or an `AssistantRequest`, over HTTP or over a
`ChatSocket`. Token counts are answered here. The other pages come from the supervisor, which knows all workers.
"""

import asyncio
import base64
import contextlib
import itertools
import logging
import math
import random
from collections import Counter
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Raw
from websockets.datastructures import Headers
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol
from websockets.utils import accept_key

from trilemma.errors import InputError
from trilemma.gateway.messages import (
    SHUTTING_DOWN,
    PageRequest,
    PageResponse,
    Problem,
    ProblemError,
    Rejected,
    invalid_request,
    no_such_model,
    overloaded,
)
from trilemma.gateway.proxy.assistant import AssistantRequest
from trilemma.gateway.proxy.bodies import RequestBody, check_nesting, peek_model
from trilemma.gateway.proxy.outbound import Destination
from trilemma.gateway.proxy.request import ProxyRequest, ResponseSink
from trilemma.gateway.proxy.state import WorkerState
from trilemma.gateway.settings import ConnectionSettings
from trilemma.gateway.setup import SERVED_APIS, Tenant
from trilemma.gateway.stored_ids import ReferenceRole, find_references
from trilemma.net.server import (
    MIN_UPLOAD_BYTES_PER_S,
    TOO_MANY_CONNECTIONS,
    HttpProblem,
    HttpRequest,
    HttpServer,
    InboundConnection,
    ServerLimits,
    too_large,
)
from trilemma.net.url import NetError, Url
from trilemma.protocols.apis import APIS
from trilemma.protocols.failures import JSON_ERRORS, ErrorCause, classify_error, error_text
from trilemma.protocols.reply import replace_lone_surrogates
from trilemma.records.record import Failure
from trilemma.text import quote

_API_BY_PATH = {root + APIS[api].route: api for api in SERVED_APIS for root in ("/v1", "")}
_COUNT_PATHS = ("/v1/messages/count_tokens", "/messages/count_tokens")
_OPERATOR_PATHS = ("/metrics", "/status", "/status.json")
_PROBE_PATHS = ("/healthz", "/readyz")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_MAX_OPEN_PAGES = 64  # of one kind, for one tenant
_PAGE_KIND_LENGTH = 8  # paths that agree in this many characters are of one kind

_LISTED_PATHS = ", ".join([*(f"/v1{APIS[api].route}" for api in SERVED_APIS), _COUNT_PATHS[0]])
_NO_ROUTE = Problem(404, "no_such_route", f"The routes are {_LISTED_PATHS} and /v1/models.", Failure.NOT_FOUND)
_NOT_AN_OPERATOR = Problem(
    401, "invalid_api_key", "This needs an operator's key, from `trilemma keys create --operator`.", Failure.AUTH
)
_ORIGIN_REFUSED = Problem(403, "origin_refused", "This web page's origin is not in server.origins.", Failure.AUTH)


class ClientRequest(HttpRequest):
    """An HTTP request to the gateway, which is also the sink of its reply. Errors have the format of `api`."""

    def __init__(
        self, connection: InboundConnection[Any], method: str, path: str, headers: dict[str, str], *, is_http_11: bool
    ) -> None:
        super().__init__(connection, method, path, headers, is_http_11=is_http_11)
        self.api = "anthropic" if path.endswith("/messages") or "anthropic-version" in headers else "chat"
        self.tenant = ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer_key = token.strip() if scheme.lower() == "bearer" else None
        self.key = headers.get("x-api-key") or headers.get("api-key") or bearer_key  # a URL would end up in logs

    def reject(self, problem: Problem, headers: dict[str, str]) -> None:
        """Sends an error, as an event if a keep-alive has already started the stream."""
        if self.is_streaming:
            self.fail_stream(b"", problem)
        else:
            self.respond(problem.status, problem.headers | headers, problem.encode_body(self.api))

    def fail_stream(self, data: bytes, problem: Problem) -> None:
        """Sends the last events, and an error after them."""
        self.end_stream(data + problem.encode_event(self.api))


class Router(HttpServer[ClientRequest]):
    """The gateway's HTTP server in one worker."""

    def __init__(self, state: WorkerState) -> None:
        super().__init__(ClientRequest, build_server_limits(state.setup.connections), state.clock)
        self.state = state
        self._open_pages: dict[int, ClientRequest] = {}
        self._page_numbers = itertools.count()
        self._token_counter = TokenCountRoute(state)

    def check_headers(self, request: ClientRequest) -> None:
        """Checks the origin, the route, the method and the key, and notes the request's API and tenant."""
        path = request.path
        if "origin" in request.headers:
            self._check_origin(request)
        if path in _API_BY_PATH:
            request.api = _API_BY_PATH[path]
            wants_websocket = "upgrade" in request.headers and request.headers["upgrade"].lower() == "websocket"
            method = "GET" if wants_websocket and request.api == "chat" else "POST"
        elif path in _COUNT_PATHS:
            request.api = "anthropic"
            method = "POST"
        elif path in _OPERATOR_PATHS or path in _PROBE_PATHS or _is_models_path(path):
            method = "GET"
        else:
            raise ProblemError(_NO_ROUTE)
        if request.method == "OPTIONS":
            return
        if request.method != method and (request.method, method) != ("HEAD", "GET"):
            request.extra_headers["allow"] = method
            raise ProblemError(Problem(405, "method_not_allowed", f"Use {method} here.", Failure.NOT_FOUND))
        if path in _OPERATOR_PATHS:
            self._require_operator(request)
        elif path not in _PROBE_PATHS:
            key = _find_socket_key(request) if method == "GET" else request.key
            request.tenant = self.state.authenticate(key).name

    def handle(self, request: ClientRequest) -> None:
        """Starts the handler of a request that has been read whole."""
        try:
            if request.method == "POST" and request.path in _COUNT_PATHS:
                self._token_counter.start(request, self.state.authenticate(request.key))
            elif request.method == "POST":
                self._start_model_call(request)
            elif request.method == "OPTIONS":
                allowed = {
                    "access-control-allow-headers": request.headers.get("access-control-request-headers", ""),
                    "access-control-allow-methods": "GET, POST",
                    "access-control-max-age": "600",
                }
                request.respond(200, allowed, b"")
            elif request.path == "/healthz":
                request.respond(200, {}, b'{"alive":true}')
            else:
                self._request_page(request)
        except ProblemError as error:
            request.reject(error.problem, {})

    def upgrade(self, request: ClientRequest, connection: InboundConnection[ClientRequest]) -> "ChatSocket":
        """Opens a WebSocket for chat."""
        if _API_BY_PATH.get(request.path) != "chat":
            raise ProblemError(Problem(404, "no_such_route", "A WebSocket opens at /v1/chat/completions."))
        return ChatSocket(self.state, connection, request)

    def reserve_body(self, request: ClientRequest, size: int) -> None:
        self.state.reserve_bytes(request.tenant, size)

    def release_body(self, request: ClientRequest, size: int) -> None:
        self.state.release_bytes(request.tenant, size)

    def note_rejection(self, problem: HttpProblem) -> None:
        self.state.send(Rejected(problem.status))

    def reject(self, request: ClientRequest, problem: HttpProblem) -> None:
        request.reject(_to_problem(problem), {})

    def on_page(self, page: PageResponse) -> None:
        """Writes a page, or a part of one, that the supervisor has made."""
        request = self._open_pages.get(page.number)
        if request is None:
            return
        if page.is_last:
            del self._open_pages[page.number]
        request.respond_in_parts(page.status, page.headers, page.body, is_last=page.is_last)

    def _start_model_call(self, request: ClientRequest) -> None:
        body = request.body
        headers = request.headers
        tenant = self.state.authenticate(request.key)  # again, since the key may have been revoked during the upload
        handler = _create_handler(self.state, request, tenant, request.api, body, request.read_delay_s)
        request.on_disconnect = handler.on_disconnect
        request.on_writable = handler.on_writable
        request.body = b""  # a long stream must not keep its prompt in memory
        request.headers = {}
        handler.start(request.api, body, headers)

    def _request_page(self, request: ClientRequest) -> None:
        if request.path in _API_BY_PATH:
            raise invalid_request("A WebSocket needs `Connection: Upgrade` too.")
        kind = request.path[:_PAGE_KIND_LENGTH]
        tenant_pages = [other for other in self._open_pages.values() if other.tenant == request.tenant]
        if len([other for other in tenant_pages if other.path[:_PAGE_KIND_LENGTH] == kind]) >= _MAX_OPEN_PAGES:
            raise ProblemError(overloaded("gateway_overloaded", "Too many pages are being made."))
        path = request.path
        tenant = ""
        if _is_models_path(path):
            path = unquote(path.removeprefix("/v1"))
            tenant = self.state.authenticate(request.key).name
        number = next(self._page_numbers)
        self._open_pages[number] = request
        self.state.send(PageRequest(number, path, tenant, request.api))

    def _check_origin(self, request: ClientRequest) -> None:
        """Allows the listed origins. Without keys, any other web page could spend through a gateway on loopback."""
        origin = request.headers["origin"]
        setup = self.state.setup
        if origin in setup.origins or "*" in setup.origins:
            request.extra_headers |= {
                "access-control-allow-origin": origin,
                "access-control-expose-headers": "*",
                "vary": "origin",
            }
            return
        # Some WebSocket clients that are not browsers send the gateway's address as their origin.
        is_gateway_address = origin.partition("://")[2] == request.headers.get("host") and _is_loopback(origin)
        if not setup.needs_keys and not is_gateway_address:
            raise ProblemError(_ORIGIN_REFUSED)

    def _require_operator(self, request: ClientRequest) -> None:
        """Requires an operator's key, unless the request is plainly from this machine.

        Behind a proxy on this machine everyone seems to be on loopback, and so does a web page under another name.
        """
        headers = request.headers
        key = request.key
        scheme, _, login = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                key = base64.b64decode(login).decode("latin-1").partition(":")[2]
        setup = self.state.setup
        is_proxied = not request.is_http_11 or any(name in headers for name in _PROXY_HEADERS)  # nginx speaks HTTP/1.0
        is_local = setup.server.is_loopback and _is_loopback(f"http://{headers.get('host', 'localhost')}")
        is_open = is_local and not (is_proxied or setup.is_private or (key and setup.needs_keys))
        if not is_open and not (key and self.state.is_operator_key(key)):
            request.extra_headers["www-authenticate"] = 'Basic realm="Trilemma: any name, and an operator\'s key"'
            raise ProblemError(_NOT_AN_OPERATOR)


def build_server_limits(limits: ConnectionSettings) -> ServerLimits:
    """Returns the HTTP server's limits. Unsent bytes need none, since a handler pauses while its client is behind."""
    return ServerLimits(
        max_body=limits.max_body,
        max_connections=limits.max_connections,
        max_unsent=math.inf,
        read_timeout_s=limits.read_timeout_s,
        write_timeout_s=limits.write_timeout_s,
        idle_timeout_s=limits.idle_timeout_s,
        allows_content_encoding=False,
    )


def _create_handler(
    state: WorkerState, sink: ResponseSink, tenant: Tenant, api: str, data: bytes, read_delay_s: float
) -> ProxyRequest | AssistantRequest:
    """Returns the handler of a model call. An unreadable body or a forbidden model is a ProxyRequest's to reject."""
    model = peek_model(data) if state.setup.assistants else None
    if model is not None and tenant.may_use(model):
        assistant = state.setup.find_assistant(model, api)
        if assistant:
            return AssistantRequest(state, sink, tenant, assistant, read_delay_s)
    return ProxyRequest(state, sink, tenant, read_delay_s)


def _to_problem(problem: HttpProblem) -> Problem:
    """Returns the gateway's form of an error that the HTTP server may have found."""
    if isinstance(problem, Problem):
        return problem
    if problem is TOO_MANY_CONNECTIONS:
        return overloaded("gateway_overloaded", "The gateway has too many connections.")
    return Problem(problem.status, problem.code, problem.message)


def _is_models_path(path: str) -> bool:
    return f"{path}/".removeprefix("/v1").startswith("/models/")


def _is_loopback(url: str) -> bool:
    try:
        return Url.parse(url).is_loopback
    except InputError:
        return False


# Counting tokens

ESTIMATED_HEADER = "x-trilemma-estimated"
MAX_OPEN_COUNTS = 32  # for one tenant, in one worker
COUNT_TIMEOUT_S = 5.0
_MAX_COUNT_BACKENDS = 2
_MAX_COUNT_REPLY_BYTES = 64 * 1024
_COUNT_HEADERS = ("anthropic-version", "anthropic-beta")


class _TokenCountReply(msgspec.Struct):
    """What a backend's count must hold."""

    input_tokens: int


class TokenCountRoute:
    """Answers /v1/messages/count_tokens from a backend or by an estimate. It takes no slot and leaves no record."""

    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._open_by_tenant = Counter[str]()

    def start(self, request: ClientRequest, tenant: Tenant) -> None:
        """Answers the request, at once or later. Raises ProblemError if it is invalid."""
        setup = self._state.setup
        body = RequestBody("anthropic", request.body)
        is_assistant = setup.find_assistant(body.model, "anthropic") is not None
        if not tenant.may_use(body.model) or not (is_assistant or setup.find_pools(body.model)):
            raise ProblemError(no_such_model(body.model))
        # An assistant's guards have not read the prompt, and a stored file may be another tenant's.
        must_stay_here = is_assistant or _names_stored_objects(body)
        targets = [] if must_stay_here else self._choose_backends(tenant, body.model)
        if not targets or self._open_by_tenant[tenant.name] >= MAX_OPEN_COUNTS:
            _respond_with_estimate(request, body)
            return
        self._state.reserve_bytes(tenant.name, body.size)
        self._open_by_tenant[tenant.name] += 1
        task = asyncio.create_task(_count_on_backends(request, body, targets))
        task.add_done_callback(lambda _: self._release(tenant, body))
        request.on_disconnect = task.cancel

    def _release(self, tenant: Tenant, body: RequestBody) -> None:
        self._open_by_tenant[tenant.name] -= 1
        self._state.release_bytes(tenant.name, body.size)

    def _choose_backends(self, tenant: Tenant, model: str) -> list[tuple[Destination, str]]:
        """Picks backends of the first rank that would serve the message, each with its own name for the model."""
        pools = [
            (pool, backend_model)
            for pool, backend_model in self._state.setup.find_pools(model)
            if "anthropic" in pool.backends[0].routes and (not tenant.regions or pool.region in tenant.regions)
        ]
        first_rank = min(((pool.standby, pool.rank) for pool, _ in pools), default=None)
        targets = []
        for pool, backend_model in pools:
            if (pool.standby, pool.rank) == first_rank:
                targets += [(self._state.destinations[backend.name], backend_model) for backend in pool.backends]
        return random.sample(targets, min(len(targets), _MAX_COUNT_BACKENDS))


async def _count_on_backends(request: ClientRequest, body: RequestBody, targets: list[tuple[Destination, str]]) -> None:
    """Passes on the first count, or the first error that is the client's. Any other failure leads to an estimate."""
    headers = {name: value for name, value in request.headers.items() if name in _COUNT_HEADERS and value.isprintable()}
    for destination, model in targets:
        with contextlib.suppress(NetError, InputError, *JSON_ERRORS):
            count_request = destination.build_count_request(body, model, headers)
            response = await destination.upstream.exchange(count_request, COUNT_TIMEOUT_S, _MAX_COUNT_REPLY_BYTES)
            document = bytes(response.body)
            if response.status == 200:
                msgspec.json.decode(document, type=_TokenCountReply)
                request.respond(200, {"x-trilemma-pool": destination.pool.name}, document)
                return
            if (
                response.status == 400
                and classify_error(response.status, response.headers, document).cause is ErrorCause.CLIENT
            ):
                cause = quote(error_text(document), [*destination.secrets, destination.backend.url.authority])
                request.reject(invalid_request(f"The backend refused it: {cause}").problem, {})
                return
    _respond_with_estimate(request, body)


def _names_stored_objects(body: RequestBody) -> bool:
    """Returns whether the body names anything stored. It rewrites what it searched, so no repeated key hides an id."""
    found = find_references(body.fields)
    if found is None:
        return False
    for name, value in found.fields.items():
        body.fields[name] = Raw(msgspec.json.encode(value))
    return any(reference.role is not ReferenceRole.SALT for reference in found.references)


def _respond_with_estimate(request: ClientRequest, body: RequestBody) -> None:
    estimate = {"input_tokens": body.input_tokens, "estimated": True}
    request.respond(200, {ESTIMATED_HEADER: "true"}, msgspec.json.encode(estimate))


# Chat over WebSocket

MAX_OPEN_CHATS = 16
MAX_CHAT_ID_LENGTH = 128
CHAT_SUBPROTOCOL = "trilemma.chat"
KEY_SUBPROTOCOL_PREFIX = "trilemma.key."  # a browser can send a key in no other header
_CHALLENGE_LENGTH = 24
_MAX_CHAT_HEADER_LENGTH = 1024
_SILENT_LOGGER = logging.Logger("websocket", logging.CRITICAL + 1)


class _ChatSocketMessage(msgspec.Struct):
    """A message from a client. Its `type` is `chat` or `cancel`, and every message about it repeats its `id`."""

    type: str
    id: str | int
    request: Raw = Raw(b"null")
    headers: dict[str, str] = {}


_decode_socket_message = msgspec.json.Decoder(_ChatSocketMessage).decode
_encode = msgspec.json.Encoder().encode


class ChatSocket:
    """A WebSocket that carries chat requests. The API key is checked again for each of them."""

    def __init__(self, state: WorkerState, connection: InboundConnection[Any], request: ClientRequest) -> None:
        """Answers the handshake, or raises ProblemError."""
        if request.method != "GET" or request.headers.get("sec-websocket-version") != "13":
            raise invalid_request("A WebSocket is opened with GET and Sec-WebSocket-Version 13.")
        challenge = request.headers.get("sec-websocket-key", "")
        if len(challenge) != _CHALLENGE_LENGTH or not challenge.isascii():
            raise invalid_request("Sec-WebSocket-Key is not valid.")
        self.connection = connection
        self.open_chats: dict[str | int, ProxyRequest | AssistantRequest] = {}
        self._state = state
        self._key = _find_socket_key(request)
        self._tenant = request.tenant
        self._max_size = state.setup.connections.max_body
        self._protocol = ServerProtocol(state=State.OPEN, max_size=self._max_size, logger=_SILENT_LOGGER)
        self._partial_message = bytearray()
        self._reserved_bytes = 0
        self._last_active_s = state.clock()
        self._partial_since_s = 0.0  # 0 unless a message is on its way
        self._behind_since_s = 0.0  # 0 while the client keeps up
        headers = Headers(Upgrade="websocket", Connection="Upgrade")
        headers["Sec-WebSocket-Accept"] = accept_key(challenge)
        if CHAT_SUBPROTOCOL in _list_subprotocols(request):
            headers["Sec-WebSocket-Protocol"] = CHAT_SUBPROTOCOL
        connection.send(b"HTTP/1.1 101 Switching Protocols\r\n" + headers.serialize())

    def data_received(self, data: bytes) -> None:
        """Parses frames, and handles each message that they complete."""
        protocol = self._protocol
        if protocol.state is not State.OPEN:
            return
        self._last_active_s = self._state.clock()
        protocol.receive_data(data)
        for frame in protocol.events_received():
            if isinstance(frame, Frame) and frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                self._partial_message += frame.data
                if frame.fin:
                    message = bytes(self._partial_message)
                    self._partial_message.clear()
                    self._partial_since_s = 0.0
                    self._handle_message(message)
        if protocol.close_sent and protocol.close_sent.code == CloseCode.MESSAGE_TOO_BIG:
            # The library has queued its close frame and sends nothing after it, so the reason has to go first.
            error = _build_error_message(None, _to_problem(too_large(self._max_size)))
            self.connection.send(Frame(Opcode.TEXT, _encode(error)).serialize(mask=False))
        self._reserve_partial_message(len(self._partial_message) + len(protocol.reader.buffer))
        self._flush()
        if self.connection.is_behind:  # or it could pile up pongs and errors that it never reads
            self.connection.transport.pause_reading()

    def send(self, message: dict[str, Any]) -> None:
        """Sends a JSON message, unless the socket is closing."""
        if self._protocol.state is State.OPEN:
            self._protocol.send_text(_encode(message))
            self._last_active_s = self._state.clock()
            self._flush()

    def ping(self) -> None:
        """Sends a ping, unless the socket is closing."""
        if self._protocol.state is State.OPEN:
            self._protocol.send_ping(b"")
            self._flush()

    def on_disconnect(self) -> None:
        """Cancels every open chat."""
        self._state.release_bytes(self._tenant, self._reserved_bytes)
        self._reserved_bytes = 0
        chats = list(self.open_chats.values())
        self.open_chats.clear()
        for chat in chats:
            chat.on_disconnect()

    def on_writable(self) -> None:
        """Reads from the client and from the backends again."""
        self._behind_since_s = 0.0
        self.connection.transport.resume_reading()
        for chat in list(self.open_chats.values()):
            chat.on_writable()

    def check_deadlines(self, now_s: float) -> None:
        """Closes a socket that is not read, sends too slowly, or has no chat and is idle or being drained."""
        limits = self._state.setup.connections
        if not self.connection.is_behind:
            self._behind_since_s = 0.0
        elif not self._behind_since_s:
            self._behind_since_s = now_s
        allowed_s = limits.read_timeout_s + self._reserved_bytes / MIN_UPLOAD_BYTES_PER_S
        if self._behind_since_s and now_s - self._behind_since_s > limits.write_timeout_s:
            self.connection.abort()
        elif self._partial_since_s and now_s - self._partial_since_s > allowed_s and not self._behind_since_s:
            self.send(_build_error_message(None, Problem(408, "request_timeout", "The message arrived too slowly.")))
            self._close(CloseCode.POLICY_VIOLATION, "too slow")
        elif not self.open_chats and self.connection.server.is_draining:
            self._close(CloseCode.SERVICE_RESTART, "the gateway is stopping")
        elif not self.open_chats and now_s - self._last_active_s > limits.idle_timeout_s:
            self._close(CloseCode.NORMAL_CLOSURE, "idle")

    def _handle_message(self, data: bytes) -> None:
        chat_id = None
        try:
            message = _parse_socket_message(data)
            if message.type == "cancel":
                self._cancel_chat(message.id)
                return
            if message.id in self.open_chats:  # an error with this id would read as the end of the other chat
                raise invalid_request(f"The id {message.id!r} is still in use.", "id")
            chat_id = message.id
            self._start_chat(message)
        except ProblemError as error:
            self.send(_build_error_message(chat_id, error.problem))

    def _start_chat(self, message: _ChatSocketMessage) -> None:
        if message.type != "chat":
            raise invalid_request("The type must be chat or cancel.", "type")
        if self.connection.server.is_draining:
            raise ProblemError(SHUTTING_DOWN)
        if len(self.open_chats) >= MAX_OPEN_CHATS:
            raise ProblemError(
                Problem(429, "too_many_open", f"A socket may have {MAX_OPEN_CHATS} open.", retry_after_s=1)
            )
        body = bytes(message.request)
        tenant = self._state.authenticate(self._key)
        read_delay_s = self.connection.read_delay.take(self._state.clock())
        chat = _create_handler(self._state, _ChatSocketSink(self, message.id), tenant, "chat", body, read_delay_s)
        self.open_chats[message.id] = chat
        headers = {
            name.lower(): value
            for name, value in message.headers.items()
            if value.isascii() and len(value) < _MAX_CHAT_HEADER_LENGTH
        }
        chat.start("chat", body, headers, streams=True)

    def _cancel_chat(self, chat_id: str | int) -> None:
        """Cancels a chat. One that has just ended gets no answer."""
        if chat := self.open_chats.pop(chat_id, None):
            chat.on_disconnect()
            self.send({"type": "cancelled", "id": chat_id})

    def _reserve_partial_message(self, size: int) -> None:
        """Counts an unfinished message against the worker's buffers, and notes when it began."""
        if not size:
            self._partial_since_s = 0.0
        elif not self._partial_since_s:
            self._partial_since_s = self._last_active_s
        self._state.release_bytes(self._tenant, self._reserved_bytes)
        self._reserved_bytes = 0
        try:
            self._state.reserve_bytes(self._tenant, size)
            self._reserved_bytes = size
        except ProblemError as error:
            self.send(_build_error_message(None, error.problem))
            self._close(CloseCode.TRY_AGAIN_LATER, "overloaded")

    def _close(self, code: int, reason: str) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.fail(code, reason)
            self._flush()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data:
                self.connection.send(data)
            else:  # the library's signal to close the connection
                self.on_disconnect()
                self.connection.close(linger=True)


class _ChatSocketSink:
    """Turns the reply to one chat into WebSocket messages."""

    def __init__(self, socket: ChatSocket, chat_id: str | int) -> None:
        self._socket = socket
        self._id = chat_id

    def send_keep_alive(self, headers: dict[str, str]) -> None:
        self._socket.ping()

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        """Sends `start`, `reply` and `done`."""
        self._socket.send({"type": "start", "id": self._id, "headers": headers})
        self._socket.send({"type": "reply", "id": self._id, "reply": _to_utf8_json(body)})
        self.end_stream(b"")

    def reject(self, problem: Problem, headers: dict[str, str]) -> None:
        self._socket.open_chats.pop(self._id, None)
        self._socket.send(_build_error_message(self._id, problem, headers))

    def start_stream(self, headers: dict[str, str], data: bytes, *, is_last: bool) -> None:
        """Sends `start`, and the first chunks."""
        self._socket.send({"type": "start", "id": self._id, "headers": headers})
        if is_last:
            self.end_stream(data)
        else:
            self.write(data)

    def write(self, data: bytes) -> bool:
        """Sends a `chunk` for each event that holds JSON."""
        for event in data.split(b"\n\n"):
            chunk = b"".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:")).strip()
            if chunk.startswith(b"{"):
                self._socket.send({"type": "chunk", "id": self._id, "chunk": _to_utf8_json(chunk)})
        return self._socket.connection.is_behind

    def end_stream(self, data: bytes) -> None:
        """Sends the last chunks, and `done`."""
        self.write(data)
        self._socket.open_chats.pop(self._id, None)
        self._socket.send({"type": "done", "id": self._id})

    def fail_stream(self, data: bytes, problem: Problem) -> None:
        self.write(data)
        self.reject(problem, {})

    def abort(self) -> None:
        self._socket.connection.abort()


def _parse_socket_message(data: bytes) -> _ChatSocketMessage:
    try:
        message = _decode_socket_message(replace_lone_surrogates(data))
    except JSON_ERRORS as error:
        check_nesting(data)
        raise invalid_request(f"A message is JSON with a type and an id: {str(error)[:200]}.") from None
    if len(str(message.id)) > MAX_CHAT_ID_LENGTH:
        raise invalid_request(f"An id may have {MAX_CHAT_ID_LENGTH} characters.", "id")
    return message


def _list_subprotocols(request: ClientRequest) -> list[str]:
    return [name.strip() for name in request.headers.get("sec-websocket-protocol", "").split(",")]


def _find_socket_key(request: ClientRequest) -> str | None:
    """Returns the API key from the usual headers, or else from a subprotocol."""
    offered = [name for name in _list_subprotocols(request) if name.startswith(KEY_SUBPROTOCOL_PREFIX)]
    if request.key or not offered:
        return request.key
    return offered[0].removeprefix(KEY_SUBPROTOCOL_PREFIX)


def _to_utf8_json(data: bytes) -> Raw:
    """Returns JSON that a text frame can hold. That must be UTF-8, and a token may be half a character."""
    return Raw(data if data.isascii() else data.decode(errors="replace").encode())


def _build_error_message(
    chat_id: str | int | None, problem: Problem, headers: dict[str, str] | None = None
) -> dict[str, Any]:
    return {
        "type": "error",
        "id": chat_id,
        "status": problem.status,
        "error": problem.error_fields("chat"),
        "headers": problem.headers | (headers or {}),
    }
