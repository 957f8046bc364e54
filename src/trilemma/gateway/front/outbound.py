"""A request as one back end is sent it. Nothing in its address or its keys comes from the client."""

from collections.abc import Callable
from urllib.parse import quote

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.gateway.front.bodies import Body
from trilemma.gateway.front.degrading import plain
from trilemma.gateway.setup import MODEL_MARK, Access, Backend, Pool
from trilemma.gateway.translation.requests import translated
from trilemma.gateway.upstream import Upstream
from trilemma.load.messages import Keys
from trilemma.load.signing import signer
from trilemma.version import __version__
from trilemma.wire import anthropic
from trilemma.wire.ask import Fields, merged
from trilemma.wire.documents import UNREADABLE

_HEADERS = {"user-agent": f"trilemma/{__version__}", "content-type": "application/json", "accept-encoding": "identity"}
_WITH_USAGE = Raw(b'{"include_usage":true}')
_MOST_HEADS = 256
_encode = msgspec.json.Encoder().encode


class Destination:
    def __init__(self, pool: Pool, backend: Backend, upstream: Upstream, access: Access) -> None:
        self.pool, self.backend, self.upstream = pool, backend, upstream
        self.secrets: list[str] = []
        self.renew(access)

    def renew(self, access: Access) -> None:
        """A request that was sent with the keys before may still be answered with them."""
        self._access, self._heads = access, dict[tuple[str, bool, str], bytes]()
        self.secrets = list(dict.fromkeys([*access.secrets, *self.secrets]))[: 3 * len(access.secrets) + 8]
        self._sign: Callable[[bytes], bytes] | None = None
        if access.aws:
            name, secret, token, region = access.aws
            keys = Keys(aws_key_id=name, aws_secret=secret, aws_token=token, aws_region=region)
            self._sign = signer(keys, self.backend.url)

    def translates(self, api: str) -> bool:
        return api == "chat" and self.pool.dialect != "openai"

    def request(
        self, body: Body, fields: Fields, model: str, passed_on: dict[str, str], salt: Fields | None = None
    ) -> bytes:
        """Raises InputError if this back end's API cannot carry it. `fields` are the caller's own copy."""
        api, pool = body.api, self.pool
        try:
            if self.translates(api):
                fields = translated(
                    {n: plain(own) for n, own in fields.items()}, pool.dialect, model, stream=body.stream
                )
            else:
                self._adapt(body, fields, model)
            if pool.body or pool.drop:
                ours = {name: plain(fields[name]) for name in pool.body if name in fields}
                fields = merged(fields | ours, pool.body | dict.fromkeys(pool.drop))
            if salt:  # last, so that neither translation nor the pool's `body` can undo it
                fields |= salt
            data = _encode(fields)
        except UNREADABLE:
            raise InputError("it holds text that is not valid Unicode, or a number out of range") from None
        if api == "anthropic" or pool.dialect == "anthropic":
            passed_on = anthropic.HEADERS | (passed_on if api == "anthropic" else _only_tracing(passed_on))
        lines = ""
        for name, text in passed_on.items():
            lines += "" if name in self._access.headers else f"{name}: {text}\r\n"
        head = self._head(api, body.stream, model)
        request = b"%b%bcontent-length: %d\r\n\r\n%b" % (head, lines.encode(), len(data), data)
        return self._sign(request) if self._sign else request

    @staticmethod
    def _adapt(body: Body, fields: Fields, model: str) -> None:
        if model:
            fields["model"] = model
        if body.stream and not body.wants_usage and body.api in ("chat", "completions"):
            options = "stream_options" in fields and plain(fields["stream_options"])
            fields["stream_options"] = options | {"include_usage": True} if options else _WITH_USAGE

    def _head(self, api: str, stream: bool, model: str) -> bytes:
        if (head := self._heads.get((api, stream, model))) is None:
            if len(self._heads) >= _MOST_HEADS:
                self._heads.clear()
            url = self.backend.routes[api][stream]
            in_path = model.removeprefix("models/") if self.pool.dialect in ("gemini", "vertex") else model
            if MODEL_MARK in url.path and not in_path.strip("."):
                raise InputError("it names no model")
            url = replace(url, path=url.path.replace(MODEL_MARK, quote(in_path, safe="")))
            head = self.upstream.route.head("POST", url, _HEADERS | self._access.headers)
            self._heads[api, stream, model] = head
        return head


def _only_tracing(headers: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in headers.items() if name.startswith("trace")}
