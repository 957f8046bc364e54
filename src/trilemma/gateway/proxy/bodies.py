"""Reads a client's request body as far as the gateway relies on it, and estimates tokens without a tokenizer.

Fields that the gateway does not need stay as raw JSON, so they reach the backend as they came and cost no time.

Four bytes a token holds only for English prose: numbers, ids and base64 take up to four times as many tokens. So
`estimate_tokens` weighs the classes of a text's bytes. The weights were fitted to four tokenizers on 53 kinds of text.
"""

import binascii
import math
import random
import re
import string
import zlib
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from trilemma.gateway.messages import BudgetHints, Surcharges, invalid_request
from trilemma.protocols.failures import JSON_ERRORS
from trilemma.protocols.reply import Reply, replace_lone_surrogates

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_KEYS = 200_000
MAX_FIELDS = 256
MAX_MODEL_LENGTH = 256
MAX_CHOICES = 128
MAX_OUTPUT_TOKENS = 10**7
MIN_THINKING_TOKENS = 1024  # Anthropic rejects a lower budget

# Every field that limits output. The last is llama.cpp's, and overrides the others there.
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
# Those that every backend of an API obeys.
LENGTH_FIELDS_BY_API = {
    "chat": ("max_tokens", "max_completion_tokens"),
    "completions": ("max_tokens",),
    "responses": ("max_output_tokens",),
    "embeddings": (),
    "anthropic": ("max_tokens",),
}

_PROMPT_FIELDS = {
    "chat": "messages",
    "completions": "prompt",
    "responses": "input",
    "embeddings": "input",
    "anthropic": "messages",
}
_CHOICE_FIELDS = ("n", "best_of", "n_cmpl")
_CASE_CHECKED_FIELDS = frozenset(("model", "stream", "stream_options", *LENGTH_FIELDS, *_CHOICE_FIELDS))
_HIDDEN_OUTPUT_FIELDS = frozenset(
    (
        *("include_reasoning", "reasoning", "reasoning_effort", "reasoning_format", "stream_reasoning", "thinking"),
        *("best_of", "prediction", "use_beam_search"),
    )
)
_MIN_RESPONSES_OUTPUT_TOKENS = 16  # OpenAI rejects a lower limit
_BYTES_PER_TOKEN = 4
_SHORT_BODY_BYTES = 2000
_SMALL_BODY_BYTES = 500_000  # a smaller body cannot pass the limit on keys
_MAX_NAME_LENGTH = 32
_NO_HINTS = BudgetHints()
_NO_SURCHARGES = Surcharges()

_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))

_PREFIX_BYTES = (256, 1024, 4096)
_MAX_LAST_PREFIXES = 12
_MAX_PREFIX_MESSAGES = 1000
_MAX_PREFIX_COMMAS = 50_000


class _StreamOptionFields(msgspec.Struct, gc=False):
    """The part of `stream_options` that the gateway reads."""

    include_usage: bool | None = None


class _KnownFields(msgspec.Struct, gc=False):
    """The top-level fields that the gateway reads, other than counts."""

    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptionFields | None = None
    background: bool | None = None
    service_tier: Any = None
    speed: Any = None
    thinking: Any = None
    min_tokens: Any = None
    inference_geo: Any = None


_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_known = msgspec.json.Decoder(_KnownFields).decode
_decode_count = msgspec.json.Decoder(int | float | None).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode


class RequestBody:
    """A checked request body. `input_tokens` is an estimate, and `output_tokens` is its limit on output, if any."""

    __slots__ = (
        *("api", "choices", "fields", "input_tokens", "model", "hints", "output_tokens", "size", "stream"),
        *("surcharges", "wants_usage"),
    )

    def __init__(self, api: str, data: bytes, *, streams: bool = False, is_limited: bool = True) -> None:
        """Raises ProblemError for an invalid body. `streams` is the default for a request that does not say.

        A short request is sized with care only if it `is_limited` in tokens or money, since that takes time.
        """
        check_nesting(data)
        data = replace_lone_surrogates(data)
        try:
            if not data.isascii():
                data.decode()
            self.fields: dict[str, Any] = _decode_fields(data)
            known = _decode_known(data)
        except JSON_ERRORS as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)[:200]
            raise invalid_request(f"The body is not a valid request in JSON: {cause}.") from None
        self.api = api
        self.size = len(data)
        self.model = known.model or ""
        self.stream = (streams if known.stream is None else known.stream) and api != "embeddings"
        self.wants_usage = bool(known.stream_options and known.stream_options.include_usage)
        self._check_fields(known)
        self.output_tokens = 0 if api == "embeddings" else self._read_output_limit()
        self.choices = max(self._read_counts(_CHOICE_FIELDS, 1, MAX_CHOICES), default=1)
        if api == "completions":
            self.choices *= _count_prompts(self.fields["prompt"])
        self.input_tokens = self.size // _BYTES_PER_TOKEN
        self.hints = _NO_HINTS
        self.surcharges = _NO_SURCHARGES
        if is_limited or self.size > _SHORT_BODY_BYTES or known.service_tier or known.speed:
            self._estimate_cost(data, known)
        if self.stream and known.stream is None:
            self.fields["stream"] = Raw(b"true")

    def prefixes(self, cache_scope: str) -> list[int]:
        """Returns hashes of the prompt's prefixes, the shortest first, for routing by prefix affinity.

        The prefixes end inside the first message, after each of the first two messages, and after each of the last few.
        """
        parts = [self.fields[name] for name in ("system", "instructions") if name in self.fields]
        parts += _split_messages(self.fields.get(_PROMPT_FIELDS[self.api], b""))
        digest = zlib.crc32(cache_scope.encode())
        first_part = memoryview(parts[0] if parts else b"")
        inside_first = [zlib.crc32(first_part[:size], digest) for size in _PREFIX_BYTES if size < len(first_part)]
        after_each = []
        for part in parts:
            digest = zlib.crc32(part, digest)
            after_each.append(digest)
        return inside_first + after_each[:2] + after_each[2:][-_MAX_LAST_PREFIXES:]

    def _check_fields(self, known: _KnownFields) -> None:
        fields = self.fields
        if len(fields) > MAX_FIELDS:
            raise invalid_request(f"A request may have {MAX_FIELDS} fields.")
        # Servers written in Go take a field in any case, and would obey one that the gateway never saw.
        all_names = "".join(fields)
        if all_names != all_names.casefold():
            for name in fields:
                if name not in _CASE_CHECKED_FIELDS and name.casefold() in _CASE_CHECKED_FIELDS:
                    raise invalid_request(f"Write {name!r} in lower case.", name)
        if len(self.model) > MAX_MODEL_LENGTH or not self.model.isprintable() or self.model in (".", ".."):
            raise invalid_request(f"A model's name may have {MAX_MODEL_LENGTH} printable characters.", "model")
        prompt_field = _PROMPT_FIELDS[self.api]
        start = bytes(memoryview(fields.get(prompt_field, b""))[:16])
        if self.api != "responses" and start in (b"", b"null"):
            raise invalid_request(f"The request has no {prompt_field}.", prompt_field)
        if prompt_field == "messages" and not (start.startswith(b"[") and start[1:].lstrip()[:1] in (b"{", b"")):
            raise invalid_request("messages must be a list of one message or more.", prompt_field)
        if known.background and self.api == "responses":
            raise invalid_request(
                "A response in the background cannot be metered, so the gateway takes none.", "background"
            )

    def _estimate_cost(self, data: bytes, known: _KnownFields) -> None:
        """Estimates the input, and finds the settings that bear on the request's cost."""
        estimate = _estimate_input(data, self.fields, _PROMPT_FIELDS[self.api])
        thinking_tokens = 0
        if isinstance(known.thinking, dict):
            thinking_tokens = _to_count(known.thinking.get("budget_tokens"))
        min_output_tokens = 1
        if thinking_tokens:
            min_output_tokens = MIN_THINKING_TOKENS + 1
        elif self.api == "responses":
            min_output_tokens = _MIN_RESPONSES_OUTPUT_TOKENS
        self.input_tokens = estimate.tokens.likely
        self.hints = BudgetHints(
            max_input_tokens=estimate.tokens.upper,
            has_unseen_input=estimate.reads_more,
            has_tools="tools" in self.fields or "functions" in self.fields,
            may_hide_output=not _HIDDEN_OUTPUT_FIELDS.isdisjoint(self.fields),
            min_output_tokens=max(min_output_tokens, _to_count(known.min_tokens)),
            thinking_tokens=thinking_tokens,
        )
        self.surcharges = Surcharges(
            tier=_to_name(known.speed if known.speed == "fast" else known.service_tier),
            region=_to_name(known.inference_geo),
            media=estimate.has_media or "modalities" in self.fields,
            long_cache=b'"ttl"' in data,
        )

    def _read_output_limit(self) -> int | None:
        """Returns the limit on output that every backend would keep to.

        Some take 0 for no limit, and any may ignore a field of another API.
        """
        limits = self._read_counts(LENGTH_FIELDS, 0, MAX_OUTPUT_TOKENS)
        if not limits or 0 in limits or self.fields.keys().isdisjoint(LENGTH_FIELDS_BY_API[self.api]):
            return None
        return max(limits)

    def _read_counts(self, names: tuple[str, ...], minimum: int, maximum: int) -> list[int]:
        """Checks and returns these fields' whole numbers. A field that says "no limit" is removed."""
        counts = []
        for name in names:
            if name not in self.fields:
                continue
            try:
                count = _decode_count(self.fields[name])
            except JSON_ERRORS:
                count = math.nan  # it is in no range
            if count is None or (count == -1 and minimum == 0):  # -1 is llama.cpp's way to say it
                del self.fields[name]
            elif not minimum <= count <= maximum or count != int(count):
                raise invalid_request(f"{name} must be a whole number from {minimum} to {maximum:,}.", name)
            else:
                counts.append(int(count))
        return counts


def decode_raw(value: Any) -> Any:
    """Returns a field's value, decoded if it is still raw JSON."""
    return msgspec.json.decode(value) if isinstance(value, Raw) else value


def peek_model(data: bytes) -> str | None:
    """Returns the model that a body names, or None if it is not a request that could be served."""
    try:
        return _decode_known(replace_lone_surrogates(data)).model or ""
    except JSON_ERRORS:
        return None


def check_nesting(data: bytes) -> None:
    """Raises ProblemError if JSON is too deep or has too many parts. It does not parse, and takes linear time."""
    if len(data) < _SMALL_BODY_BYTES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_BRACES_AS_BRACKETS, _NOT_STRUCTURE)
    pieces = structure.replace(b'""', b"").split(b'"', 4 * MAX_CONTAINERS)
    outside_strings = b"".join(pieces[::2])
    brackets = outside_strings.replace(b":", b"")
    if len(outside_strings) - len(brackets) > MAX_KEYS:
        raise invalid_request(f"A request may hold {MAX_KEYS:,} keys.")
    if len(brackets) > 2 * MAX_CONTAINERS or len(pieces) > 4 * MAX_CONTAINERS:
        raise invalid_request(f"A request may hold {MAX_CONTAINERS:,} objects and arrays.")
    for _ in range(MAX_DEPTH):  # each round removes the innermost level
        length_before = len(brackets)
        brackets = brackets.replace(b"[]", b"")
        if len(brackets) == length_before and b"[" * MAX_DEPTH not in brackets:
            return
    if brackets:
        raise invalid_request(f"A request may be nested {MAX_DEPTH} deep.")


def _to_count(value: Any) -> int:
    """Returns a positive whole number, or 0 for anything else, which is the backend's to reject."""
    return min(value, MAX_OUTPUT_TOKENS) if isinstance(value, int) and value > 0 else 0


def _to_name(value: Any) -> str | None:
    return value[:_MAX_NAME_LENGTH] if isinstance(value, str) else None


def _count_prompts(prompt: Raw) -> int:
    """Returns the number of prompts in a completions request. A list of numbers is one prompt, as tokens."""
    if not re.match(rb'\[\s*["\[]', memoryview(prompt)):
        return 1
    text = bytes(prompt).replace(b"\\\\", b"").replace(b'\\"', b"")
    texts = text.count(b'"') // 2
    token_lists = text.count(b"[") - 1
    return max(1, texts or token_lists)


def _split_messages(prompt: Raw | bytes) -> list[Any]:
    """Returns a prompt's first messages as raw JSON. What is no list, or may be a very long one, counts as one."""
    if bytes(prompt).count(b",") >= _MAX_PREFIX_COMMAS:
        return [prompt]
    try:
        return _decode_list(prompt)[:_MAX_PREFIX_MESSAGES]
    except JSON_ERRORS:
        return [prompt]


# Tokens in a text


class TokenEstimate(NamedTuple):
    """A number of tokens. `likely` follows the median tokenizer, and `upper` the one that needs the most."""

    likely: int
    upper: int


# Each class of bytes has a one-byte name. A byte in none of them is ".".
_BYTE_CLASSES = {
    b"v": b"aeiou",
    b"c": b"bcdfghlmnprstwy",
    b"r": b"jkqvxz",  # rare in English
    b"U": string.ascii_uppercase.encode(),
    b"0": string.digits.encode(),
    b" ": b" \t\r\n",
    b"2": bytes(range(0xC0, 0xE0)),  # the first byte of a character of two
    b"3": bytes(range(0xE0, 0xF0)),
    b"4": bytes(range(0xF0, 0x100)),
    b"-": bytes(range(0x80, 0xC0)),  # the other bytes of such characters
}
_CLASS_BY_BYTE = b"".join(
    next((name for name, members in _BYTE_CLASSES.items() if byte in members), b".") for byte in range(256)
)
# A sequence of classes, and the tokens that it adds to `likely` and to `upper`.
_WEIGHTS = (
    (b"v", 0.03, 0.2),
    (b"c", 0.28, 0.25),
    (b"r", 0.43, 1.47),
    (b"U", 0.52, 0.65),
    (b"0", 0.33, 1.15),
    (b".", 0.67, 0.7),
    (b" ", 0.13, 0.03),
    (b"2", 0.42, 1.61),
    (b"3", 0.71, 2.36),
    (b"4", 2.08, 3.99),
    (b"cccc", 2.91, 2.47),
    (b" 0", 1.54, 0.82),
    (b"0c", 2.46, 0.71),
    (b"0U", 0.76, 0.0),
    (b" v ", 1.68, 1.52),
    (b" c ", 0.93, 0.55),
    (b"cU", 1.9, 2.44),
)
# JSON's escapes, each with a character that is as long in UTF-8.
_ESCAPES = (
    (re.compile(rb"\\u0[0-7]\w\w"), "\u00e9".encode()),
    (re.compile(rb"\\u[dD][89abAB]\w\w"), "\U0001f600".encode()),
    (re.compile(rb"\\u[dD][c-fC-F]\w\w"), b""),
    (re.compile(rb"\\u\w{4}"), "\u4e00".encode()),
)
_SAMPLE_BLOCKS = 64
_SAMPLE_BLOCK_BYTES = 256


def estimate_tokens(text: bytes) -> TokenEstimate:
    """Estimates the tokens in UTF-8 text, which may be JSON. A long one is sampled, so that the time is bounded."""
    sample = _sample_text(text)
    scale = len(text) / max(1, len(sample))
    if b"\\" in sample:
        sample = _unescape(sample)
    classes = sample.translate(_CLASS_BY_BYTE)
    likely = 0.0
    upper = 0.0
    for sequence, likely_weight, upper_weight in _WEIGHTS:
        count = classes.count(sequence)
        likely += count * likely_weight
        upper += count * upper_weight
    upper = min(max(upper, likely), len(sample))  # no token is shorter than a byte
    return TokenEstimate(math.ceil(min(likely, upper) * scale), math.ceil(upper * scale))


def _sample_text(text: bytes) -> bytes:
    """Takes one block from each equal stretch, at a random place, so that no layout of a text can hide from it."""
    stretch = len(text) // _SAMPLE_BLOCKS
    if stretch <= _SAMPLE_BLOCK_BYTES:
        return text
    blocks = []
    for number in range(_SAMPLE_BLOCKS):
        start = number * stretch + random.randrange(stretch - _SAMPLE_BLOCK_BYTES + 1)
        blocks.append(text[start : start + _SAMPLE_BLOCK_BYTES])
    return b"".join(blocks)


def _unescape(text: bytes) -> bytes:
    text = text.replace(b"\\\\", b"/").replace(b"\\n", b"\n").replace(b'\\"', b'"')
    if b"\\u" in text:
        for escape, character in _ESCAPES:
            text = escape.sub(character, text)
    return text


# Tokens in a request's input


class _InputEstimate(NamedTuple):
    """A request's input. One that `reads_more` names a stored object, a document's URL, or a provider's own tool."""

    tokens: TokenEstimate
    reads_more: bool
    has_media: bool = False


_IMAGE_TOKENS = TokenEstimate(1000, 5000)
_PAGE_TOKENS = TokenEstimate(1500, 3500)
_PDF_BYTES_PER_PAGE = 20_000  # for a file whose list of pages is compressed
# The likely and the fewest bytes for a token. Audio has 32 tokens a second, as 16 kHz WAV and as 32 kbit/s MP3.
_MEDIA_BYTES_PER_TOKEN = {"audio": (1000, 125), "video": (300, 50)}
_MEDIUM_BY_PART_TYPE = {
    **dict.fromkeys(("image_url", "input_image", "image", "image_embeds", "computer_screenshot"), "image"),
    **dict.fromkeys(("input_audio", "audio_url", "audio"), "audio"),
    **dict.fromkeys(("video_url", "input_video"), "video"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
}
_PAYLOAD_FIELDS = (*_MEDIUM_BY_PART_TYPE, "url", "data", "file_data", "source")
_MAY_HOLD_MEDIA = re.compile(rb'"type"\s*:\s*"(?:input_[aifv]|image|audio|video|file|document|computer_|item_ref)')
_READS_MORE_FIELDS = ("previous_response_id", "conversation", "web_search_options", "mcp_servers")
_SERVER_TOOL = re.compile(rb'"type"\s*:\s*"(?:web_|file_search|code_|image_generation|mcp)|"google_?[sS]earch"')
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


def _estimate_input(data: bytes, fields: dict[str, Any], prompt_field: str) -> _InputEstimate:
    """Estimates the text and the media of the body `data`, whose `fields` are still raw JSON."""
    reads_more = any(name in fields and bytes(fields[name]) != b"null" for name in _READS_MORE_FIELDS)
    if "tools" in fields and _SERVER_TOOL.search(fields["tools"]):
        reads_more = True
    if prompt_field not in fields or not _MAY_HOLD_MEDIA.search(fields[prompt_field]):
        return _InputEstimate(estimate_tokens(data), reads_more)
    try:
        prompt = msgspec.json.decode(fields[prompt_field])
    except JSON_ERRORS:
        return _InputEstimate(estimate_tokens(data), reads_more)
    media = _MediaCounter()
    media.extract(prompt)
    text = estimate_tokens(msgspec.json.encode(fields | {prompt_field: prompt}))
    tokens = TokenEstimate(text.likely + media.likely, text.upper + media.upper)
    return _InputEstimate(tokens, reads_more or media.has_reference, has_media=media.upper > 0)


class _MediaCounter:
    """Adds up the tokens of a prompt's media, and removes their payloads, so that what is left is its text."""

    def __init__(self) -> None:
        self.likely = 0
        self.upper = 0
        self.has_reference = False  # to content that is not in the body

    def extract(self, parts: Any) -> None:
        """Counts the media in a list of messages or parts. The same words in a tool's arguments are text."""
        if not isinstance(parts, list):
            return
        for part in parts:
            if not isinstance(part, dict):
                continue
            part_type = str(part.get("type"))
            if part_type in _MEDIUM_BY_PART_TYPE:
                self._add(_MEDIUM_BY_PART_TYPE[part_type], part)
            elif part_type == "item_reference":
                self.has_reference = True
            else:
                self.extract(part.get("content"))
                self.extract(part.get("output"))

    def _add(self, medium: str, part: dict[str, Any]) -> None:
        source = part.get("source")
        if isinstance(source, dict) and source.get("type") in ("text", "content"):
            self.extract(source.get("content"))
            return
        payload = _pop_payload(part)
        if medium == "image":
            tokens = _IMAGE_TOKENS
        elif not payload or "://" in payload[:10]:
            self.has_reference = True
            tokens = _PAGE_TOKENS
        elif medium == "file":
            tokens = _estimate_file(payload)
        else:
            likely_bytes, fewest_bytes = _MEDIA_BYTES_PER_TOKEN[medium]
            size_bytes = len(payload) * 3 // 4
            tokens = TokenEstimate(size_bytes // likely_bytes, size_bytes // fewest_bytes)
        self.likely += tokens.likely
        self.upper += tokens.upper


def _pop_payload(part: dict[str, Any]) -> str:
    """Removes and returns a part's data or address."""
    for field in _PAYLOAD_FIELDS:
        value = part.get(field)
        if isinstance(value, str):
            del part[field]
            return value
        if isinstance(value, dict):
            return _pop_payload(value)
    return ""


def _estimate_file(payload: str) -> TokenEstimate:
    encoded = payload.partition(",")[2] if payload.startswith("data:") else payload
    try:
        content = binascii.a2b_base64(encoded)
    except ValueError:
        return estimate_tokens(payload.encode())
    if not content.startswith(b"%PDF"):
        return estimate_tokens(content)
    pages = len(_PDF_PAGE.findall(content)) or 1 + len(content) // _PDF_BYTES_PER_PAGE
    return TokenEstimate(pages * _PAGE_TOKENS.likely, pages * _PAGE_TOKENS.upper)


# Tokens in a stream's output

_METER_BLOCK_CHARACTERS = 1000  # each estimate is rounded up, so those of shorter texts are not added up


class OutputMeter:
    """Counts a stream's output as it flows, for a budget that is near its end. It reports about every `step` tokens."""

    def __init__(self, reply: Reply, step: int) -> None:
        self._reply = reply
        self._step = step
        self._unsettled_text: list[str] = []
        self._settled_tokens = 0
        self._counted_characters = 0
        self._reported_tokens = 0
        reply.kept_text = self._unsettled_text

    def is_report_due(self) -> bool:
        """Returns whether the count should be reported. No text has many more tokens than characters."""
        if self._reply.characters - self._counted_characters < self._step:
            return False
        tokens = self.count()
        if tokens - self._reported_tokens < self._step // 2:
            return False
        self._reported_tokens = tokens
        return True

    def count(self) -> int:
        """Returns the output so far: the backend's running count, its events or its text, whichever is most."""
        reply = self._reply
        latest_text = "".join(self._unsettled_text)
        text_tokens = self._settled_tokens + estimate_tokens(latest_text.encode(errors="replace")).likely
        if len(latest_text) >= _METER_BLOCK_CHARACTERS:
            self._settled_tokens = text_tokens
            self._unsettled_text.clear()
        self._counted_characters = reply.characters
        from_text = text_tokens + reply.reasoning_bytes // _BYTES_PER_TOKEN
        return max(reply.usage.output or 0, len(reply.output_times), from_text)
