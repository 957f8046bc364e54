"""Builds the request that one backend is sent, with any cap on its output and any degradation steps.

Nothing in its address or its credentials comes from the client.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from trilemma import __version__
from trilemma.errors import InputError
from trilemma.gateway.proxy.bodies import (
    LENGTH_FIELDS,
    LENGTH_FIELDS_BY_API,
    MIN_THINKING_TOKENS,
    RequestBody,
    decode_raw,
)
from trilemma.gateway.setup import MODEL_PLACEHOLDER, Backend, Pool, PoolCredentials, pool_capabilities
from trilemma.gateway.upstream import Upstream
from trilemma.loadgen.messages import Credentials, build_signer
from trilemma.policy.overload import DegradationStep, Rung
from trilemma.protocols.anthropic import HEADERS as ANTHROPIC_HEADERS
from trilemma.protocols.failures import JSON_ERRORS
from trilemma.protocols.reply import Reply
from trilemma.protocols.request import SYSTEM_ROLES, Fields, merge_fields, plain_text
from trilemma.protocols.translation.adaptation import Adaptation
from trilemma.protocols.translation.capabilities import SELF_HOSTED, Capabilities
from trilemma.protocols.translation.requests import LIMIT_FIELDS, adapt_native, translate_chat
from trilemma.protocols.translation.tools import check_schema_sizes

_BASE_HEADERS = {
    "user-agent": f"trilemma/{__version__}",
    "content-type": "application/json",
    "accept-encoding": "identity",
}
_INCLUDE_USAGE = Raw(b'{"include_usage":true}')
_MAX_CACHED_MODELS = 256  # clients can make up any number of names
_REASONING_FIELDS = ("thinking", "reasoning_effort")
_encode = msgspec.json.Encoder().encode


class Destination:
    """One backend as a worker sees it: its pool, its connections and its credentials."""

    def __init__(self, pool: Pool, backend: Backend, upstream: Upstream) -> None:
        self.pool = pool
        self.backend = backend
        self.upstream = upstream
        self.secrets: list[str] = []  # to hide wherever the backend's words are passed on
        self._capabilities: dict[str, Capabilities | None] = {}
        self.update_credentials(PoolCredentials())

    def update_credentials(self, credentials: PoolCredentials) -> None:
        """Takes new credentials. The last few stay secret, since an answer to an earlier request may quote them."""
        self._credentials = credentials
        self._encoded_headers: dict[tuple[str, bool, str], bytes] = {}
        max_secrets = 3 * len(credentials.secrets) + 8
        self.secrets = list(dict.fromkeys([*credentials.secrets, *self.secrets]))[:max_secrets]
        self._sign: Callable[[bytes], bytes] | None = None
        if credentials.aws:
            key_id, secret, token, region = credentials.aws
            keys = Credentials(aws_key_id=key_id, aws_secret=secret, aws_token=token, aws_region=region)
            self._sign = build_signer(keys, self.backend.url)

    def translates(self, api: str) -> bool:
        """Returns whether a request in this API is translated into the backend's own."""
        return api == "chat" and self.pool.dialect != "openai"

    def build_request(
        self,
        body: RequestBody,
        fields: Fields,
        model: str,
        *,
        headers: dict[str, str],
        salt: Fields | None,
        adaptation: Adaptation,
        output_cap: int | None,
    ) -> bytes:
        """Returns the HTTP request, and notes in `adaptation` what had to change. `fields` are the caller's own copy.

        Raises InputError if this backend cannot take the request.
        """
        api = body.api
        pool = self.pool
        try:
            if model:
                fields["model"] = model
            if body.stream and not body.wants_usage and api in ("chat", "completions"):
                _request_usage(fields)
            capabilities = self._look_up_capabilities(model)
            if capabilities is not None:
                fields = self._adapt_to_model(body, fields, model, capabilities, adaptation)
            if pool.body or pool.drop:
                fields = self._apply_pool_settings(body, fields, adaptation)
                if output_cap and pool.dialect in ("openai", "anthropic"):  # a budget's cap overrides those settings
                    length_field = "max_completion_tokens" if "max_tokens" in pool.drop else pool.length_field
                    cap_output(fields, api, output_cap, length_field)
            if salt:  # last, so that neither translation nor the pool's `body` can undo it
                fields |= salt
            data = _encode(fields)
        except JSON_ERRORS:
            raise InputError("it holds text that is not valid Unicode, or a number out of range") from None
        if api == "anthropic":
            headers = ANTHROPIC_HEADERS | headers
        elif pool.dialect == "anthropic":
            headers = ANTHROPIC_HEADERS | {name: value for name, value in headers.items() if name.startswith("trace")}
        shared_headers = self._encoded_headers.get((api, body.stream, model)) or self._encode_shared_headers(
            api, body.stream, model
        )
        return self._encode_request(shared_headers, headers, data)

    def build_count_request(self, body: RequestBody, model: str, headers: dict[str, str]) -> bytes:
        """Returns the HTTP request that asks a backend of Anthropic's API to count the body's tokens."""
        url = self.backend.routes["anthropic"][0]
        url = replace(url, path=f"{url.path}/count_tokens")
        shared_headers = self.upstream.route.encode_request_headers(
            "POST", url, _BASE_HEADERS | self._credentials.headers
        )
        fields = body.fields | {"model": model} if model else body.fields
        return self._encode_request(shared_headers, ANTHROPIC_HEADERS | headers, _encode(fields))

    def _look_up_capabilities(self, model: str) -> Capabilities | None:
        """Returns what the model accepts, or None for a self-hosted engine, which gets a request as it came."""
        if model not in self._capabilities:
            if len(self._capabilities) >= _MAX_CACHED_MODELS:
                self._capabilities.clear()
            capabilities = pool_capabilities(self.pool, model)
            is_engine = capabilities.api is SELF_HOSTED and self.pool.kind != "api"
            self._capabilities[model] = None if is_engine else capabilities
        return self._capabilities[model]

    def _adapt_to_model(
        self, body: RequestBody, fields: Fields, model: str, capabilities: Capabilities, adaptation: Adaptation
    ) -> Fields:
        """Returns the request in the backend's own API, without the settings that the model would reject."""
        adaptation.start()
        for name in self.pool.drop:
            if name not in LIMIT_FIELDS:  # a limit is still sent, under the backend's own name for it
                fields.pop(name, None)
        if body.api != "chat" or capabilities.api.name in ("self-hosted", "hosted"):
            adapt_native(fields, body.api, capabilities, adaptation)
            return fields
        check_schema_sizes(fields)
        request = {name: decode_raw(value) for name, value in fields.items()}
        for name in _REASONING_FIELDS:  # the rest of the request has to fit the pool's own setting
            if name in self.pool.body:
                request[name] = self.pool.body[name]
        return translate_chat(request, capabilities, model, adaptation, stream=body.stream)

    def _apply_pool_settings(self, body: RequestBody, fields: Fields, adaptation: Adaptation) -> Fields:
        """Returns the request with the pool's `body` merged in, and without the fields in its `drop`."""
        pool = self.pool
        for name in pool.drop:
            if name in body.fields:
                adaptation.note(name)
        decoded = {name: decode_raw(fields[name]) for name in pool.body if name in fields}
        fields = merge_fields(fields | decoded, pool.body | dict.fromkeys(pool.drop))
        if pool.provider in ("openai", "azure") and "max_tokens" in fields and "max_completion_tokens" in fields:
            fields["max_completion_tokens"] = fields.pop("max_tokens")  # they reject the two together
        return fields

    def _encode_shared_headers(self, api: str, stream: bool, model: str) -> bytes:
        """Returns and caches the request line and the headers that all such requests share."""
        whole_url, stream_url = self.backend.routes[api]
        url = stream_url if stream else whole_url
        model_in_path = model.removeprefix("models/") if self.pool.dialect in ("gemini", "vertex") else model
        if MODEL_PLACEHOLDER in url.path and not model_in_path.strip("."):
            raise InputError("it names no model")
        url = replace(url, path=url.path.replace(MODEL_PLACEHOLDER, quote(model_in_path, safe="")))
        shared_headers = self.upstream.route.encode_request_headers(
            "POST", url, _BASE_HEADERS | self._credentials.headers
        )
        if len(self._encoded_headers) >= _MAX_CACHED_MODELS:
            self._encoded_headers.clear()
        self._encoded_headers[api, stream, model] = shared_headers
        return shared_headers

    def _encode_request(self, shared_headers: bytes, headers: dict[str, str], data: bytes) -> bytes:
        lines = ""
        for name, value in headers.items():
            if name not in self._credentials.headers:
                lines += f"{name}: {value}\r\n"
        request = b"%b%bcontent-length: %d\r\n\r\n%b" % (shared_headers, lines.encode(), len(data), data)
        return self._sign(request) if self._sign else request


def _request_usage(fields: Fields) -> None:
    """Makes a stream end with its token counts, which the record needs."""
    options = decode_raw(fields["stream_options"]) if "stream_options" in fields else None
    fields["stream_options"] = options | {"include_usage": True} if options else _INCLUDE_USAGE


# Caps on output


_NEARLY_AT_CAP = 0.95
_LARGE_CAP_TOKENS = 16_384  # many models write less, and each server has its own words for that
_LENGTH_FINISH_REASONS = ("length", "max_tokens", "max_output_tokens")
_CAP_TOO_HIGH = re.compile(
    r"context (length|size|window|limit)|max_model_len|max\w*tokens.{0,120}(too large|must be <|less than|at most"
    r"|exceed|above maximum|> \d|range)",
    re.IGNORECASE,
)
_ABOUT_LENGTH = re.compile(r"token|length|limit|max", re.IGNORECASE)
_ENDED_BY_LENGTH = re.compile(rb'"finish_reason"\s*:\s*"length"')
_CAP_TOO_LOW = re.compile(r"min_tokens|budget_tokens")


def cap_output(fields: Fields, api: str, cap: float, length_field: str) -> bool:
    """Limits a request's output to `cap` tokens, and returns whether that is lower than the request's own limit.

    `length_field` is the pool's name for that limit in a chat request.
    """
    limits = {name: decode_raw(fields[name]) for name in LENGTH_FIELDS if name in fields}
    if 0 in limits.values():  # some servers take it for no limit, and with `echo` it asks only to score the prompt
        if decode_raw(fields.get("echo")):
            cap = 1
        limits = {name: limit or math.inf for name, limit in limits.items()}
    fields |= {name: int(cap) for name, limit in limits.items() if limit > cap}
    obeyed_field = length_field if api == "chat" else LENGTH_FIELDS_BY_API[api][0]
    has_obeyed_limit = obeyed_field in limits or (api == "chat" and "max_tokens" in limits)
    if not has_obeyed_limit:  # a limit under a name that this backend may ignore would be none
        fields[obeyed_field] = int(min([cap, *limits.values()]))
    return not limits or max(limits.values()) > cap


def fit_thinking_budget(fields: Fields, cap: int) -> None:
    """Lowers a budget for thinking to half of a lower cap on output, since Anthropic rejects one above the cap."""
    thinking = decode_raw(fields["thinking"])
    if thinking["budget_tokens"] >= cap:
        fields["thinking"] = thinking | {"budget_tokens": max(MIN_THINKING_TOKENS, cap // 2)}


def has_reached_cap(reply: Reply, last_data: bytes, cap: int) -> bool:
    """Returns whether any choice of a reply was ended by this cap, and not by a lower limit."""
    finish_reason = (reply.finish_reason or "").lower()
    if finish_reason not in _LENGTH_FINISH_REASONS and not _ENDED_BY_LENGTH.search(last_data):
        return False
    return reply.usage.output is None or reply.usage.output >= cap * _NEARLY_AT_CAP


def may_be_cap_error(message: str, cap: int) -> bool:
    """Returns whether a backend's error may be about this cap being above what the model can write."""
    if _CAP_TOO_LOW.search(message):
        return False
    if cap > _LARGE_CAP_TOKENS and (str(cap) in message or _ABOUT_LENGTH.search(message)):
        return True
    return bool(_CAP_TOO_HIGH.search(message))


# Degradation steps


_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "max_tool_calls")
_TOOL_IN_USE = re.compile(rb'"(?:tool_calls" ?: ?\[\s*\{|tool_use"|function_call_output"|tool_result")')
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[\u3002\n]")


def degrade(fields: Fields, api: str, steps: Sequence[Rung], short_prompt: str | None, length_field: str) -> list[str]:
    """Applies the ladder's steps to a request in any API, and returns the names of those that changed it.

    A step leaves alone a request that it cannot make sense of, which is then the backend's to reject.
    """
    if api == "embeddings":
        return []
    applied = []
    for step, amount in steps:
        has_changed = False
        try:
            if step is DegradationStep.SHORTER_PROMPT:
                has_changed = _shorten_system_prompt(fields, amount, short_prompt)
            elif step is DegradationStep.NO_TOOLS:
                has_changed = _drop_tools(fields)
            elif step is DegradationStep.CAP_OUTPUT and _is_above_thinking_budget(fields, amount):
                has_changed = cap_output(fields, api, amount, length_field)
        except (LookupError, TypeError, ValueError, AttributeError):
            continue
        if has_changed:
            applied.append(step.value)
    return applied


def _is_above_thinking_budget(fields: Fields, cap: float) -> bool:
    """Returns whether Anthropic would accept this cap."""
    thinking = decode_raw(fields.get("thinking")) or {}
    return bool(thinking.get("budget_tokens", 0) < cap)


def _drop_tools(fields: Fields) -> bool:
    """Removes the tools, unless the client demands a call or the conversation is already using them."""
    choice = decode_raw(fields.get("tool_choice") or fields.get("function_call")) or "auto"
    choice_type = choice.get("type") if isinstance(choice, dict) else choice
    tools = decode_raw(fields.get("tools") or fields.get("functions"))
    history = msgspec.json.encode(fields.get("messages") or fields.get("input"))
    if not tools or choice_type not in ("auto", "none") or _TOOL_IN_USE.search(history):
        return False
    for name in _TOOL_FIELDS:
        fields.pop(name, None)
    return True


def _shorten_system_prompt(fields: Fields, share: float, short_prompt: str | None) -> bool:
    """Shortens only the first system prompt, since later ones are often what was retrieved for this question."""
    for name in ("system", "instructions"):
        if content := decode_raw(fields.get(name)):
            shorter = _shorten_text(content, share, short_prompt)
            fields[name] = shorter or content
            return bool(shorter)
    name = "messages" if "messages" in fields else "input"
    messages = msgspec.json.decode(fields[name], type=list[Raw])
    first = msgspec.json.decode(messages[0])
    if first.get("role") not in SYSTEM_ROLES:
        return False
    shorter = _shorten_text(first["content"], share, short_prompt)
    if not shorter:
        return False
    fields[name] = Raw(msgspec.json.encode([first | {"content": shorter}, *messages[1:]]))
    return True


def _shorten_text(content: Any, share: float, short_prompt: str | None) -> str | None:
    """Returns `short_prompt`, or else the text without `share` of it, cut at a sentence's end. None if neither fits."""
    text = content if isinstance(content, str) else "\n".join(plain_text(part) or "" for part in content)
    if short_prompt is not None:
        return short_prompt if len(short_prompt) < len(text) else None
    kept_length = int(len(text) * (1 - share)) + 1
    sentence_ends = [match.end() for match in _SENTENCE_END.finditer(text, 0, kept_length)]
    if not sentence_ends:
        return None
    return text[: sentence_ends[-1]].rstrip() or None
