"""A request as one back end is sent it. Nothing in its address or its keys comes from the client."""

from collections.abc import Callable
from urllib.parse import quote

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.gateway.front.bodies import Body
from trilemma.gateway.front.degrading import cap, plain
from trilemma.gateway.setup import MODEL_MARK, Access, Backend, Pool
from trilemma.gateway.translation.adaptation import Adaptation
from trilemma.gateway.translation.capabilities import Capabilities, capabilities_of
from trilemma.gateway.translation.native import adapt_native
from trilemma.gateway.translation.parameters import LIMIT_FIELDS
from trilemma.gateway.translation.requests import adapted_chat
from trilemma.gateway.translation.schemas import check_schema_sizes
from trilemma.gateway.translation.table import SELF_HOSTED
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
_REASONING_FIELDS = ("thinking", "reasoning_effort")
_encode = msgspec.json.Encoder().encode


class Destination:
    def __init__(self, pool: Pool, backend: Backend, upstream: Upstream, access: Access) -> None:
        self.pool, self.backend, self.upstream = pool, backend, upstream
        self.secrets: list[str] = []
        self._capabilities: dict[str, Capabilities | None] = {}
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
        self,
        body: Body,
        fields: Fields,
        model: str,
        passed_on: dict[str, str],
        salt: Fields | None,
        adaptation: Adaptation,
        output_cap: int | None = None,
    ) -> bytes:
        """Returns the HTTP request, and notes in `adaptation` what had to change. `fields` are the caller's own copy.

        Raises InputError if this backend cannot take the request.
        """
        api = body.api
        pool = self.pool
        try:
            self._adapt(body, fields, model)
            if (capabilities := self._capabilities_of(model)) is not None:
                fields = self._fitted(body, fields, model, capabilities, adaptation)
            if pool.body or pool.drop:
                fields = self._with_pool_settings(body, fields, adaptation)
                if output_cap and pool.dialect in ("openai", "anthropic"):  # a budget's limit comes before those
                    name = "max_completion_tokens" if "max_tokens" in pool.drop else pool.length_field
                    cap(fields, api, output_cap, name)
            if salt:  # last, so that neither translation nor the pool's `body` can undo it
                fields |= salt
            data = _encode(fields)
        except UNREADABLE:
            raise InputError("it holds text that is not valid Unicode, or a number out of range") from None
        if api == "anthropic" or pool.dialect == "anthropic":
            passed_on = anthropic.HEADERS | (passed_on if api == "anthropic" else _only_tracing(passed_on))
        return self._http(self._head(api, body.stream, model), passed_on, data)

    def count_request(self, body: Body, model: str, passed_on: dict[str, str]) -> bytes:
        """Returns the HTTP request that asks a backend of Anthropic's API to count the body's tokens."""
        url = self.backend.routes["anthropic"][0]
        url = replace(url, path=f"{url.path}/count_tokens")
        head = self.upstream.route.head("POST", url, _HEADERS | self._access.headers)
        fields = body.fields | {"model": model} if model else body.fields
        return self._http(head, anthropic.HEADERS | passed_on, _encode(fields))

    def _capabilities_of(self, model: str) -> Capabilities | None:
        """Returns None for a self-hosted engine, which gets a request as it came."""
        if model not in self._capabilities:
            if len(self._capabilities) >= _MOST_HEADS:
                self._capabilities.clear()
            capabilities = capabilities_of(self.pool, model)
            is_engine = capabilities.api is SELF_HOSTED and self.pool.kind != "api"
            self._capabilities[model] = None if is_engine else capabilities
        return self._capabilities[model]

    def _fitted(
        self, body: Body, fields: Fields, model: str, capabilities: Capabilities, adaptation: Adaptation
    ) -> Fields:
        adaptation.start()
        for name in self.pool.drop:
            if name not in LIMIT_FIELDS:  # a limit is still sent, under the backend's own name for it
                fields.pop(name, None)
        if body.api != "chat" or capabilities.api.name in ("self-hosted", "hosted"):
            adapt_native(fields, body.api, capabilities, adaptation)
            return fields
        check_schema_sizes(fields)
        request = {name: plain(value) for name, value in fields.items()}
        for name in _REASONING_FIELDS:  # the rest of the request has to fit the pool's own setting
            if name in self.pool.body:
                request[name] = self.pool.body[name]
        return adapted_chat(request, capabilities, model, adaptation, stream=body.stream)

    def _with_pool_settings(self, body: Body, fields: Fields, adaptation: Adaptation) -> Fields:
        pool = self.pool
        for name in pool.drop:
            if name in body.fields:
                adaptation.note(name)
        decoded = {name: plain(fields[name]) for name in pool.body if name in fields}
        fields = merged(fields | decoded, pool.body | dict.fromkeys(pool.drop))
        if pool.provider in ("openai", "azure") and "max_tokens" in fields and "max_completion_tokens" in fields:
            fields["max_completion_tokens"] = fields.pop("max_tokens")  # they refuse the two together
        return fields

    def _http(self, head: bytes, passed_on: dict[str, str], data: bytes) -> bytes:
        lines = ""
        for name, text in passed_on.items():
            lines += "" if name in self._access.headers else f"{name}: {text}\r\n"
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
