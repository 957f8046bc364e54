"""A client's request, checked as far as the gateway relies on it. What it does not need stays as bytes."""

import re
import zlib
from typing import Any

import msgspec
from msgspec import Raw

from trilemma.gateway.front.inputs import size_input
from trilemma.gateway.messages import Needs, Surcharges
from trilemma.gateway.problems import invalid
from trilemma.wire.documents import UNREADABLE, without_half_characters

DEEPEST, MOST_CONTAINERS, MOST_KEYS, MOST_FIELDS = 64, 100_000, 200_000, 256
_SMALL = 500_000
_SHORT = 2000
_BYTES_A_TOKEN = 4
_NO_NEEDS = Needs()
_NO_SURCHARGES = Surcharges()
_LONGEST_NAME = 32
LEAST_THINKING = 1024  # Anthropic refuses a lower budget
_LEAST_RESPONSES_OUTPUT = 16  # OpenAI refuses a lower limit
_HIDING_FIELDS = frozenset(
    ("include_reasoning", "reasoning", "reasoning_effort", "reasoning_format", "stream_reasoning", "thinking")
) | frozenset(("best_of", "prediction", "use_beam_search"))
LONGEST_MODEL, MOST_CHOICES, MOST_OUTPUT = 256, 128, 10**7
PROMPT_FIELDS = {"chat": "messages", "completions": "prompt", "responses": "input"}
PROMPT_FIELDS |= {"embeddings": "input", "anthropic": "messages"}
# The last of each is llama.cpp's, and overrides the others there.
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
HEEDED_LENGTHS = {"chat": LENGTH_FIELDS[:2], "responses": LENGTH_FIELDS[2:3], "embeddings": ()}
HEEDED_LENGTHS |= dict.fromkeys(("completions", "anthropic"), LENGTH_FIELDS[:1])
_CHOICE_FIELDS = ("n", "best_of", "n_cmpl")
_GUARDED = frozenset(("model", "stream", "stream_options", *LENGTH_FIELDS, *_CHOICE_FIELDS))
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
_OPENINGS, _MOST_PREFIXES = (256, 1024, 4096), 12


class _StreamOptions(msgspec.Struct, gc=False):
    include_usage: bool | None = None


class _Known(msgspec.Struct, gc=False):
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    background: bool | None = None
    service_tier: Any = None
    speed: Any = None
    thinking: Any = None
    min_tokens: Any = None
    inference_geo: Any = None


_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_known = msgspec.json.Decoder(_Known).decode
_decode_count = msgspec.json.Decoder(int | float | None).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode


class Body:
    """Building one raises ProblemError. `input_tokens` is an estimate."""

    __slots__ = (
        *("api", "choices", "fields", "input_tokens", "model", "needs", "output_tokens", "size", "stream"),
        *("surcharges", "wants_usage"),
    )

    def __init__(self, api: str, data: bytes, *, streams: bool = False, is_limited: bool = True) -> None:
        """`streams` is the default for a request that does not say.

        A short request is sized with care only if it `is_limited` in tokens or money, since that takes time.
        """
        check_nesting(data)
        data = without_half_characters(data)
        try:
            if not data.isascii():
                data.decode()
            self.fields: dict[str, Any] = _decode_fields(data)
            known = _decode_known(data)
        except UNREADABLE as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)[:200]
            raise invalid(f"The body is not a valid request in JSON: {cause}.") from None
        self.api, self.size, self.model = api, len(data), known.model or ""
        self.stream = (streams if known.stream is None else known.stream) and api != "embeddings"
        self.wants_usage = bool(known.stream_options and known.stream_options.include_usage)
        self._check(known)
        self.output_tokens = 0 if api == "embeddings" else self._output_limit()
        self.choices = max(self._counts(_CHOICE_FIELDS, 1, MOST_CHOICES), default=1)
        if api == "completions":
            self.choices *= _prompts_in(self.fields["prompt"])
        self.input_tokens = len(data) // _BYTES_A_TOKEN
        self.needs = _NO_NEEDS
        self.surcharges = _NO_SURCHARGES
        if is_limited or len(data) > _SHORT or known.service_tier or known.speed:
            self._size_up(data, known)
        if self.stream and known.stream is None:
            self.fields["stream"] = Raw(b"true")

    def prefixes(self, tenant: str) -> list[int]:
        """Of the first message's openings, and of the prompt up to the end of its first and last few messages."""
        prompt = self.fields.get(PROMPT_FIELDS[self.api], b"")
        messages = _first_messages(prompt)
        parts = [self.fields[name] for name in ("system", "instructions") if name in self.fields] + messages
        digest = zlib.crc32(tenant.encode())
        first = memoryview(parts[0] if parts else b"")
        openings = [zlib.crc32(first[:size], digest) for size in _OPENINGS if size < len(first)]
        ends = [digest := zlib.crc32(part, digest) for part in parts]
        return openings + ends[:2] + ends[2:][-_MOST_PREFIXES:]

    def _check(self, known: _Known) -> None:
        fields, prompt = self.fields, PROMPT_FIELDS[self.api]
        if len(fields) > MOST_FIELDS:
            raise invalid(f"A request may have {MOST_FIELDS} fields.")
        # Servers written in Go take a field in any case, and would obey one that we never saw.
        for name in fields if (names := "".join(fields)) != names.casefold() else ():
            if name not in _GUARDED and name.casefold() in _GUARDED:
                raise invalid(f"Write {name!r} in lower case.", name)
        if len(self.model) > LONGEST_MODEL or not self.model.isprintable() or self.model in (".", ".."):
            raise invalid(f"A model's name may have {LONGEST_MODEL} printable characters.", "model")
        opening = bytes(memoryview(fields.get(prompt, b""))[:16])
        if self.api != "responses" and opening in (b"", b"null"):
            raise invalid(f"The request has no {prompt}.", prompt)
        if prompt == "messages" and not (opening.startswith(b"[") and opening[1:].lstrip()[:1] in (b"{", b"")):
            raise invalid("messages must be a list of one message or more.", prompt)
        if known.background and self.api == "responses":
            raise invalid("A response in the background cannot be metered, so the gateway takes none.", "background")

    def _size_up(self, data: bytes, known: _Known) -> None:
        """Estimates the input, and finds the settings that bear on the request's cost."""
        size = size_input(data, self.fields, PROMPT_FIELDS[self.api])
        thinking_tokens = _whole(known.thinking.get("budget_tokens")) if isinstance(known.thinking, dict) else 0
        least_output_tokens = 1
        if thinking_tokens:
            least_output_tokens = LEAST_THINKING + 1
        elif self.api == "responses":
            least_output_tokens = _LEAST_RESPONSES_OUTPUT
        self.input_tokens = size.tokens.likely
        self.needs = Needs(
            most_input_tokens=size.tokens.most,
            reads_more=size.reads_more,
            has_tools="tools" in self.fields or "functions" in self.fields,
            may_hide_output=not _HIDING_FIELDS.isdisjoint(self.fields),
            least_output_tokens=max(least_output_tokens, _whole(known.min_tokens)),
            thinking_tokens=thinking_tokens,
        )
        self.surcharges = Surcharges(
            tier=_name(known.speed if known.speed == "fast" else known.service_tier),
            region=_name(known.inference_geo),
            media=size.has_media or "modalities" in self.fields,
            long_cache=b'"ttl"' in data,
        )

    def _output_limit(self) -> int | None:
        """Returns the limit on output that every backend would keep to.

        Some take 0 for no limit, and any may ignore a field of another API.
        """
        limits = self._counts(LENGTH_FIELDS, 0, MOST_OUTPUT)
        if not limits or 0 in limits or self.fields.keys().isdisjoint(HEEDED_LENGTHS[self.api]):
            return None
        return max(limits)

    def _counts(self, names: tuple[str, ...], least: int, most: int) -> list[int]:
        """Checks and returns these fields' whole numbers. A field that says "none" is removed."""
        counts = []
        for name in names:
            if name in self.fields:
                try:
                    count = _decode_count(self.fields[name])
                except UNREADABLE:
                    count = -2
                if count is None or (count == -1 and not least):  # llama.cpp's way to say that there is no limit
                    del self.fields[name]
                elif not least <= count <= most or count != int(count):
                    raise invalid(f"{name} must be a whole number from {least} to {most:,}.", name)
                else:
                    counts.append(int(count))
        return counts


def model_in(data: bytes) -> str | None:
    """None if it is no request that could be served."""
    try:
        return _decode_known(without_half_characters(data)).model or ""
    except UNREADABLE:
        return None


def check_nesting(data: bytes) -> None:
    """On the bytes alone, in time that grows only with their length."""
    if len(data) < _SMALL and data.count(b"[") + data.count(b"{") <= DEEPEST:
        return
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACES_AS_BRACKETS, _NOT_STRUCTURE)
    pieces = marks.replace(b'""', b"").split(b'"', 4 * MOST_CONTAINERS)
    outside = b"".join(pieces[::2])
    if len(outside) - len(brackets := outside.replace(b":", b"")) > MOST_KEYS:
        raise invalid(f"A request may hold {MOST_KEYS:,} keys.")
    if len(brackets) > 2 * MOST_CONTAINERS or len(pieces) > 4 * MOST_CONTAINERS:
        raise invalid(f"A request may hold {MOST_CONTAINERS:,} objects and arrays.")
    for _ in range(DEEPEST):
        brackets, before = brackets.replace(b"[]", b""), len(brackets)
        if len(brackets) == before and b"[" * DEEPEST not in brackets:
            return
    if brackets:
        raise invalid(f"A request may be nested {DEEPEST} deep.")


def _whole(value: Any) -> int:
    """Returns a count that the backend will judge, or 0 if it is none."""
    return min(value, MOST_OUTPUT) if isinstance(value, int) and value > 0 else 0


def _name(value: Any) -> str | None:
    return value[:_LONGEST_NAME] if isinstance(value, str) else None


def _prompts_in(prompt: Raw) -> int:
    """A list of numbers is one prompt, as tokens."""
    if not re.match(rb'\[\s*["\[]', memoryview(prompt)):
        return 1
    text = bytes(prompt).replace(b"\\\\", b"").replace(b'\\"', b"")
    return max(1, text.count(b'"') // 2 or text.count(b"[") - 1)


def _first_messages(prompt: Raw | bytes) -> list[Any]:
    """What is no list, or may be a very long one, counts as one message."""
    try:
        return _decode_list(prompt)[:1000] if bytes(prompt).count(b",") < _SMALL // 10 else [prompt]
    except UNREADABLE:
        return [prompt]
