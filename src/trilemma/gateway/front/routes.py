"""Which route a request is for, and who may use it."""

import base64
import contextlib
import itertools
from urllib.parse import unquote

from trilemma.errors import InputError
from trilemma.gateway.front.calls import Call
from trilemma.gateway.front.clients import Client
from trilemma.gateway.front.context import Context
from trilemma.gateway.front.conversation import handler_for
from trilemma.gateway.front.counting import TokenCounts
from trilemma.gateway.front.sockets import Socket, key_of
from trilemma.gateway.messages import Page, Query
from trilemma.gateway.problems import Problem, ProblemError, overloaded
from trilemma.gateway.setup import SERVED_APIS
from trilemma.net.url import Url
from trilemma.records.record import Failure
from trilemma.wire.apis import APIS

_APIS = {root + APIS[api].route: api for api in SERVED_APIS for root in ("/v1", "")}
_COUNTING = ("/v1/messages/count_tokens", "/messages/count_tokens")
_OPERATORS = ("/metrics", "/status", "/status.json")
_PROBES = ("/healthz", "/readyz")
_PROXIED = ("forwarded", "x-forwarded-for", "x-real-ip")
_MOST_QUERIES = 64  # of one kind, for one tenant
_NO_ROUTE = Problem(
    404,
    "no_such_route",
    f"The routes are {', '.join(list(_APIS)[::2])}, {_COUNTING[0]} and /v1/models.",
    Failure.NOT_FOUND,
)
_NOT_AN_OPERATOR = Problem(
    401, "invalid_api_key", "This needs an operator's key, from `trilemma keys create --operator`.", Failure.AUTH
)
_FOREIGN_PAGE = Problem(403, "origin_refused", "This web page's origin is not in server.origins.", Failure.AUTH)


class Routes:
    def __init__(self, context: Context) -> None:
        self.context, self.clients = context, set[Client]()
        self._queries, self._numbers = dict[int, Call](), itertools.count()
        self._token_counts = TokenCounts(context)

    def screen(self, call: Call) -> None:
        path, headers = call.path, call.headers
        if "origin" in headers:
            self._allow_origin(call)
        if (api := _APIS.get(path)) is not None:
            call.api, method = api, "GET" if api == "chat" and _wants_a_socket(call) else "POST"
        elif path in _COUNTING:
            call.api = "anthropic"
            method = "POST"
        elif path in _OPERATORS or path in _PROBES or _is_for_models(path):
            method = "GET"
        else:
            raise ProblemError(_NO_ROUTE)
        if call.method == "OPTIONS":
            return
        if call.method != method and (call.method, method) != ("HEAD", "GET"):
            call.more_headers["allow"] = method
            raise ProblemError(Problem(405, "method_not_allowed", f"Use {method} here.", Failure.NOT_FOUND))
        if path in _OPERATORS:
            self._require_an_operator(call)
        elif path not in _PROBES:
            call.tenant = self.context.tenant_of(key_of(call) if method == "GET" else call.key).name

    def handle(self, call: Call) -> None:
        context = self.context
        try:
            if call.method == "POST" and call.path in _COUNTING:
                self._token_counts.start(call, context.tenant_of(call.key))
            elif call.method == "POST":
                tenant = context.tenant_of(call.key)
                call.listener = passage = handler_for(context, call, tenant, call.api, call.body, call.waited_s)
                body, headers, call.body, call.headers = call.body, call.headers, b"", {}
                passage.start(call.api, body, headers)
            elif call.method == "OPTIONS":
                asked = call.headers.get("access-control-request-headers", "")
                allowed = {"access-control-allow-headers": asked, "access-control-allow-methods": "GET, POST"}
                call.answer(200, allowed | {"access-control-max-age": "600"}, b"")
            elif call.path == "/healthz":
                call.answer(200, {}, b'{"alive":true}')
            else:
                self._query(call)
        except ProblemError as error:
            call.refuse(error.problem, {})

    def upgrade(self, call: Call, client: Client) -> Socket:
        if _APIS.get(call.path) != "chat":
            raise ProblemError(Problem(404, "no_such_route", "A WebSocket opens at /v1/chat/completions."))
        return Socket(self.context, client, call)

    def take(self, page: Page) -> None:
        call = self._queries.get(page.number)
        if call is None:
            return
        if page.is_last:
            del self._queries[page.number]
        call.answer_part(page.status, page.headers, page.body, is_last=page.is_last)

    def _query(self, call: Call) -> None:
        if call.path in _APIS:
            raise ProblemError(Problem(400, "invalid_request", "A WebSocket needs `Connection: Upgrade` too."))
        if (
            sum((own.tenant, own.path[:8]) == (call.tenant, call.path[:8]) for own in self._queries.values())
            >= _MOST_QUERIES
        ):
            raise ProblemError(overloaded("gateway_overloaded", "Too many pages are being made."))
        page, tenant = call.path, ""
        if _is_for_models(page):
            page, tenant = unquote(page.removeprefix("/v1")), self.context.tenant_of(call.key).name
        self._queries[number := next(self._numbers)] = call
        self.context.send(Query(number, page, tenant, call.api))

    def _allow_origin(self, call: Call) -> None:
        """Without keys, any web page that the operator opens could otherwise spend through a gateway on loopback."""
        origin, setup = call.headers["origin"], self.context.setup
        if origin in setup.origins or "*" in setup.origins:
            call.more_headers |= {"access-control-allow-origin": origin, "access-control-expose-headers": "*"}
            call.more_headers["vary"] = "origin"
        elif not setup.needs_keys and not _is_own_address(origin, call):
            raise ProblemError(_FOREIGN_PAGE)

    def _require_an_operator(self, call: Call) -> None:
        """Behind a proxy on this machine everyone seems to be on loopback, and so does a page under another name."""
        headers, key = call.headers, call.key
        scheme, _, login = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                key = base64.b64decode(login).decode("latin-1").partition(":")[2]
        setup = self.context.setup
        is_proxied = not call.is_chunked or any(own in headers for own in _PROXIED)  # nginx speaks HTTP/1.0
        is_local = setup.server.is_loopback and _is_loopback(f"http://{headers.get('host', 'localhost')}")
        is_open = is_local and not (is_proxied or setup.is_private or (key and setup.needs_keys))
        if not is_open and not (key and self.context.is_operator(key)):
            call.more_headers["www-authenticate"] = 'Basic realm="Trilemma: any name, and an operator\'s key"'
            raise ProblemError(_NOT_AN_OPERATOR)


def _wants_a_socket(call: Call) -> bool:
    return "upgrade" in call.headers and call.headers["upgrade"].lower() == "websocket"


def _is_for_models(path: str) -> bool:
    return f"{path}/".removeprefix("/v1").startswith("/models/")


def _is_own_address(origin: str, call: Call) -> bool:
    """Some WebSocket clients that are no browsers send that."""
    return origin.partition("://")[2] == call.headers.get("host") and _is_loopback(origin)


def _is_loopback(url: str) -> bool:
    try:
        return Url.parse(url).is_loopback
    except InputError:
        return False
