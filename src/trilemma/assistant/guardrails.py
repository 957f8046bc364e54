"""The two stages that can block a request: the rules and the guardrail.

The rules are local patterns. They run before every other stage, and they alone decide where text may be sent. Each
built-in pattern runs in time that is linear in the text's length.

The guardrail runs after them, beside the cache. It checks for denied topics, and then asks a local classifier, a
moderation service or a model.
"""

import json
import math
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import regex

from trilemma.assistant.execution import MODEL_POOL, embed_once, model_may_see, query_model, run_concurrently
from trilemma.assistant.plugins import HttpService
from trilemma.assistant.request import (
    MEDIA_PARTS,
    REPLY_ROLES,
    BlockedError,
    PipelineRequest,
    StageError,
    hash_json,
    join_message_parts,
)
from trilemma.assistant.settings import MEDIA_KIND, PERSONAL_KINDS, GuardrailSettings, RulesSettings
from trilemma.errors import InputError, suggestion
from trilemma.protocols.request import SYSTEM_ROLES, Fields
from trilemma.quality.sandbox import compile_pattern, normalize_in_pieces

# The rules

_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}\u034f]")
_MIN_SCANNED_INTEGER = 10**8  # a larger number among a tool's arguments may be a card or a phone number
_USER_ID_FIELDS = ("user", "safety_identifier")
_MAY_BE_AN_IBAN = regex.compile(r"[A-Za-z]{2}[0-9]{2} ?[A-Za-z0-9]{4}")  # which spares most text twelve patterns


class _CompiledDetector(NamedTuple):
    """A pattern that finds one kind of sensitive text, ready to run."""

    kind: str
    pattern: "regex.Pattern[str]"
    is_valid: Callable[[str], bool]


class RulesStage:
    """Finds sensitive text by its form, and redacts it, marks the request as sensitive, or blocks the request."""

    def __init__(self, settings: RulesSettings) -> None:
        self._redacted_kinds = _expand_kinds(settings.redact)
        self._sensitive_kinds = _expand_kinds(settings.sensitive)
        self._blocked_kinds = _expand_kinds(settings.block)
        self._deadline_s = settings.deadline_s
        used_kinds = self._redacted_kinds | self._sensitive_kinds | self._blocked_kinds
        self._detectors: list[_CompiledDetector] = []
        for kind, detectors in DETECTORS.items():
            if kind in used_kinds:
                for detector in detectors:
                    self._detectors.append(_CompiledDetector(kind, regex.compile(detector.pattern), detector.is_valid))
        for kind, pattern in settings.patterns.items():
            self._detectors.append(_CompiledDetector(kind, compile_pattern(pattern), bool))

    async def apply(self, request: PipelineRequest) -> None:
        """Applies the rules to every text in the request."""
        request.fields, request.is_sensitive = await MODEL_POOL.run(self._scan_request, request.fields)
        request.messages = request.fields["messages"]

    async def redact_added_text(self, request: PipelineRequest, texts: list[str]) -> list[str]:
        """Applies the rules to text from a plugin or a stage. The user did not write it, so it is never blocked."""
        scanner = self._new_scanner(also_redact=self._blocked_kinds)
        redacted: list[str] = await MODEL_POOL.run(scanner.scan_value, texts)
        if scanner.found_kinds & self._sensitive_kinds:
            request.is_sensitive = True
        return redacted

    def _new_scanner(self, also_redact: set[str]) -> "_TextScanner":
        return _TextScanner(self._detectors, self._redacted_kinds | also_redact, self._deadline_s)

    def _scan_request(self, fields: Fields) -> tuple[Fields, bool]:
        """Returns the redacted request, and whether it is sensitive. Raises BlockedError.

        An earlier reply of a model or a tool must not block a chat for good, and the user's id must neither block nor
        mark it. What would do so there is redacted instead.
        """
        user_text = self._new_scanner(also_redact=set())
        replies = self._new_scanner(also_redact=self._blocked_kinds)
        user_ids = self._new_scanner(also_redact=self._blocked_kinds | self._sensitive_kinds)
        redacted = dict(fields)
        for name, value in fields.items():
            if name in _USER_ID_FIELDS:
                redacted[name] = user_ids.scan_value(value)
            elif name not in ("messages", "model"):
                redacted[name] = user_text.scan_value(value)
        redacted["messages"] = []
        for message in fields["messages"]:
            scanner = replies if message["role"] in REPLY_ROLES else user_text
            redacted["messages"].append(scanner.scan_message(message))
        if blocked := user_text.found_kinds & self._blocked_kinds:
            raise BlockedError(min(blocked))
        found_kinds = user_text.found_kinds | replies.found_kinds
        return redacted, bool(found_kinds & self._sensitive_kinds)


class _TextScanner:
    """One pass over JSON values, which returns redacted copies and collects the kinds that it finds.

    It raises TimeoutError once the stage's deadline has passed.
    """

    def __init__(self, detectors: list[_CompiledDetector], redacted_kinds: set[str], deadline_s: float) -> None:
        self.found_kinds: set[str] = set()
        self._detectors = detectors
        self._redacted_kinds = redacted_kinds
        self._until_s = time.monotonic() + deadline_s

    def scan_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Scans a chat message, except for its role."""
        redacted = {"role": message["role"]}
        for name, value in message.items():
            if name not in ("role", "content"):
                redacted[name] = self.scan_value(value)
        if isinstance(message.get("content"), list):
            redacted["content"] = [self._scan_part(part) for part in message["content"]]
        elif "content" in message:
            redacted["content"] = self.scan_value(message["content"])
        return redacted

    def scan_value(self, value: Any, *, in_arguments: bool = False) -> Any:
        """Scans every text in a JSON value, keys included. In a tool call's arguments, long integers count too."""
        if isinstance(value, str):
            return self._scan_text(value)
        if isinstance(value, list):
            return [self.scan_value(item, in_arguments=in_arguments) for item in value]
        if isinstance(value, dict):
            return {self._scan_text(name): self._scan_field(name, item, in_arguments) for name, item in value.items()}
        if in_arguments and isinstance(value, int) and value > _MIN_SCANNED_INTEGER:
            text = self._scan_text(str(value))
            return value if text.isdecimal() else text
        return value

    def _scan_field(self, name: str, value: Any, in_arguments: bool) -> Any:
        """Parses a tool call's arguments first: they are JSON inside a string, whose escapes would hide a match."""
        if name != "arguments" or not isinstance(value, str) or in_arguments:
            return self.scan_value(value, in_arguments=in_arguments)
        try:
            arguments = json.loads(value)
            redacted = self.scan_value(arguments, in_arguments=True)
        except (ValueError, RecursionError):
            return self._scan_text(value)
        return value if redacted == arguments else json.dumps(redacted)

    def _scan_part(self, part: dict[str, Any]) -> Any:
        unscanned = {"type"}
        part_type = part.get("type")
        if part_type in MEDIA_PARTS:
            self.found_kinds.add(MEDIA_KIND)
            if MEDIA_KIND in self._redacted_kinds:
                return {"type": "text", "text": _placeholder(MEDIA_KIND)}
            unscanned.add(str(part_type))
        return {name: value if name in unscanned else self.scan_value(value) for name, value in part.items()}

    def _scan_text(self, text: str) -> str:
        """Normalizes the text before matching. A text with nothing to redact is returned as it came."""
        normalized = text if text.isascii() else self._normalize(text)
        may_have_iban = _MAY_BE_AN_IBAN.search(normalized)
        spans = []
        for kind, pattern, is_valid in self._detectors:
            timeout_s = self._time_left_s()
            if kind == "iban" and not may_have_iban:
                continue
            group = "it" if "it" in pattern.groupindex else 0
            for match in pattern.finditer(normalized, concurrent=True, timeout=timeout_s, overlapped=kind == "card"):
                if match[group] and is_valid(match[group]):
                    self.found_kinds.add(kind)
                    if kind in self._redacted_kinds:
                        spans.append((match.start(group), match.end(group), kind))
        return _replace_spans(normalized, spans) if spans else text

    def _normalize(self, text: str) -> str:
        """Folds full-width letters and removes invisible characters, so that neither can hide a match."""
        pieces = []
        for piece in normalize_in_pieces("NFKC", text):
            self._time_left_s()
            pieces.append(piece)
        return _INVISIBLE.sub("", "".join(pieces), concurrent=True, timeout=self._time_left_s())

    def _time_left_s(self) -> float:
        left_s = self._until_s - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        return left_s


def _replace_spans(text: str, spans: list[tuple[int, int, str]]) -> str:
    """Replaces each (start, end, kind) by a placeholder. Overlapping spans get that of the first and longest."""
    parts = []
    position = 0
    for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= position:
            parts += [text[position:start], _placeholder(kind)]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _placeholder(kind: str) -> str:
    return f"[{kind.upper()}]"


def _expand_kinds(names: Iterable[str]) -> set[str]:
    kinds = set(names)
    if "personal" in kinds:
        kinds.remove("personal")
        kinds.update(PERSONAL_KINDS)
    return kinds


# The built-in detectors

_STARTS = r"(?<![A-Za-z0-9])"
_ENDS = r"(?![A-Za-z0-9])"
_GAP = r"[ .\p{Pd}]"
_API_KEYS = (
    r"(?:sk|rk|pk)[-_](?=[\w-]{0,200}\d)[\w-]{20,}+",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"(?:gh[pousr]_|github_pat_|glpat-|hf_|npm_|xox[abeprs]-|tri-)(?=[\w-]{0,200}[\dA-Z])[\w-]{20,}+",
    r"AIza[\w-]{35}",
    r"ya29\.[\w.-]{20,}+",
    r"(?<![\w-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*+",
)
_SECRET_NAME = (
    r"(?i:pass(?:word|wd|phrase)|secret|(?:api|access|secret|private)[ _-]?key|(?:access|auth|api)[ _-]?token)"
)
_ASSIGNMENT = r"[ \t]{0,3}[:=][ \t]{0,3}"
_LABELLED = rf"""(?i: ?(?:number|no\.?|#))?["']?(?:{_ASSIGNMENT}| is | )["']?"""
_PHONE = r"(?i:(?:tele|cell ?)?phone|tel\.?|mobile|cell|fax|call me (?:at|on))"
_SECRET_VALUE = r"""[^\s"'<$%{\[][^\s"']{5,}+"""


class PatternDetector(NamedTuple):
    """A pattern for sensitive text. If it has a group named `it`, only that group is sensitive."""

    pattern: str
    is_valid: Callable[[str], bool] = bool  # a further test of a match, such as a checksum


def _digits(text: str) -> list[int]:
    return [int(character) for character in text if character.isdecimal()]


def _passes_luhn(text: str) -> bool:
    digits = _digits(text)[::-1]
    doubled = (sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return (sum(digits[::2]) + sum(doubled)) % 10 == 0


def _passes_iban_checksum(text: str) -> bool:
    iban = text.replace(" ", "")
    if len(iban) < 15:
        return False
    number = "".join(str(int(character, 36)) for character in iban[4:] + iban[:4])
    return int(number) % 97 == 1


def _is_not_a_word(text: str) -> bool:
    return not text.rstrip(".,;:!?)").isalpha()


def _has_national_phone_length(text: str) -> bool:
    return 10 <= len(_digits(text)) <= 12


# Where a number could end in several places, each length has a detector, so that digits after it cannot hide it.
_CARDS = (
    rf"[2-6]\d{{3}}(?:{_GAP}?\d{{4}}){{3}}{_GAP}?\d{{3}}",
    rf"[2-6]\d{{3}}(?:{_GAP}?\d{{4}}){{3}}",
    rf"3\d{{3}}{_GAP}?\d{{6}}{_GAP}?\d{{4,5}}",
)
_IBANS = (rf"[A-Za-z]{{2}}[0-9]{{2}}(?: ?[A-Za-z0-9]{{4}}){{{count}}}" for count in range(7, 1, -1))
_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"

DETECTORS: dict[str, list[PatternDetector]] = {
    "secret": [
        PatternDetector(r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----.*?(?:-----END [A-Z ]{0,50}-----|\Z)"),
        PatternDetector(f"{_STARTS}(?:{'|'.join(_API_KEYS)})"),
        PatternDetector(r"://[^\s/:@]{0,200}+:(?P<it>[^\s/@]{1,200}+)@"),
        PatternDetector(rf"{_STARTS}(?i:bearer|basic) (?=[\w.+/=~-]{{0,200}}\d)(?P<it>[\w.+/=~-]{{20,}}+)"),
        PatternDetector(rf"""{_SECRET_NAME}["']?(?:{_ASSIGNMENT}| is )["']?(?P<it>{_SECRET_VALUE})""", _is_not_a_word),
        PatternDetector(
            rf"""(?m){_SECRET_NAME}["']?{_ASSIGNMENT}["']?(?P<it>\p{{L}}{{6,}}+)(?=["']|[.,;]|[ \t\r]{{0,3}}$)"""
        ),
    ],
    "email": [PatternDetector(r"[\w.%+-]{1,64}+@(?:[\w-]{1,63}+\.){1,8}(?!(?i:png|jpe?g|gif|svg|webp)\b)\p{L}{2,24}")],
    "iban": [
        PatternDetector(f"{_STARTS}{iban}{tail}{_ENDS}", _passes_iban_checksum)
        for iban in _IBANS
        for tail in (" ?[A-Za-z0-9]{1,3}", "")
    ],
    "card": [PatternDetector(rf"(?<!\d|\d\.){card}(?!\d)", _passes_luhn) for card in _CARDS],
    "ssn": [
        PatternDetector(r"(?<![\d-])(?!000|666|9)\d{3}([ \p{Pd}])(?!00)\d{2}\1(?!0000)\d{4}(?!-?\d)"),
        PatternDetector(rf"{_STARTS}(?i:ssn|social security){_LABELLED}(?P<it>\d{{9}})(?!\d)"),
    ],
    "ip": [
        PatternDetector(rf"(?<![\w.]){_OCTET}(?:\.{_OCTET}){{3}}(?!\.?\d)"),
        PatternDetector(
            r"(?i)(?<![\w:])[23f][0-9a-f]{3}(?:(?::[0-9a-f]{1,4}){7}|(?=[0-9a-f:]{0,30}::)(?:::?[0-9a-f]{1,4}){1,6})"
        ),
    ],
    "phone": [
        PatternDetector(rf"{_STARTS}{_PHONE}{_LABELLED}(?P<it>\d{{7,15}})(?!\d)"),
        PatternDetector(
            rf"(?<![\w+])\+[1-9](?:{_GAP}?\(\d{{1,4}}\))?(?:(?:{_GAP}?\(\d{{1,4}}\))?{_GAP}?\d){{7,14}}(?!\d)"
        ),
        PatternDetector(rf"(?<![\w.-])(?:1{_GAP})?(?:\([2-9]\d\d\) ?|[2-9]\d\d{_GAP})\d{{3}}{_GAP}\d{{4}}(?![.-]?\d)"),
        PatternDetector(r"(?<![\w.,/-])0[1-9]\d{0,3}(?:[ /]\d{2,8}){1,4}(?![\d:/])", _has_national_phone_length),
    ],
}


# The guardrail

_MAX_PASSED_TEXTS = 10_000  # whose hashes are remembered, so that a chat's history is not checked again
_VERDICT_MAX_TOKENS = 40
_MAX_WHOLE_TEXT_LENGTH = 2000
_MAX_SENTENCE_GROUPS = 64
_MAX_LENGTH_TOKENIZED_ON_LOOP = 1000
_SENTENCE_END = regex.compile(r"(?<=[.!?\u3002])\s+|\n\s*\n")  # unlike `re`, it releases the GIL


class GuardrailStage:
    """Checks every user message that the model will see, since a client writes its own history."""

    def __init__(self, settings: GuardrailSettings, embedder_name: str, sensitive_model: str | None) -> None:
        self._settings = settings
        self._sensitive_model = sensitive_model
        self._passed_hashes: OrderedDict[str, None] = OrderedDict()
        if settings.topics:
            from trilemma.assistant.models import load_embedder

            self._embedder = load_embedder(embedder_name)
            self._example_topics = [topic for topic, examples in settings.topics.items() for _ in examples]
            texts = [text for examples in settings.topics.values() for text in examples]
            self._example_vectors = np.array([self._embedder.embed(text) for text in texts])
        if settings.classifier:
            from trilemma.assistant.models import load_classifier

            self._classifier = load_classifier(settings.classifier)
            unknown = [label for label in settings.labels if label not in self._classifier.labels]
            if unknown or not settings.labels:
                hint = suggestion(unknown[0] if unknown else "", self._classifier.labels)
                raise InputError(f"guardrail.labels: name those of the classifier that block; {hint}")
        self._service = HttpService(settings) if settings.url else None

    async def run(self) -> None:
        """Keeps the connections to the moderation service, until it is cancelled."""
        if self._service:
            await self._service.stay_open()

    async def check(self, request: PipelineRequest) -> None:
        """Raises BlockedError if any check objects to a text that has not passed before."""
        unchecked_roles = (*SYSTEM_ROLES, *REPLY_ROLES)
        texts = [join_message_parts(message) for message in request.messages if message["role"] not in unchecked_roles]
        texts.append(request.rewritten_question or "")
        hashes = {text: hash_json([request.principal.tenant, text]) for text in texts if text.strip()}
        new_texts = [text for text, digest in hashes.items() if digest not in self._passed_hashes]
        if not new_texts:
            return
        if self._settings.topics:
            for text in reversed(new_texts):
                await self._check_topics(request, text)
        checks = []
        if self._settings.classifier:
            checks.append(self._check_with_classifier(new_texts))
        if self._service:
            checks.append(self._check_with_service(request, new_texts, self._service))
        if self._settings.model:
            checks.append(self._check_with_model(request, new_texts, self._settings.model))
        await run_concurrently(checks)
        self._passed_hashes.update(dict.fromkeys(hashes[text] for text in new_texts))
        while len(self._passed_hashes) > _MAX_PASSED_TEXTS:
            self._passed_hashes.popitem(last=False)

    async def _check_topics(self, request: PipelineRequest, text: str) -> None:
        """Compares the text with the topics' examples, and each sentence too, since other text would dilute it."""
        if len(text) <= _MAX_WHOLE_TEXT_LENGTH:
            pieces = _split_for_topics(text)
        else:
            pieces = await MODEL_POOL.run(_split_for_topics, text)
        for piece in pieces:
            windows = self._embedder.model.split_into_windows(piece)
            while (window := await _next_window(windows, piece)) is not None:
                similarities = self._example_vectors @ await embed_once(request, self._embedder, window)
                if similarities.max() >= self._settings.similarity:
                    raise BlockedError(self._example_topics[int(similarities.argmax())])

    async def _check_with_classifier(self, texts: list[str]) -> None:
        for text in texts:
            windows = self._classifier.model.split_into_windows(text)
            while (window := await _next_window(windows, text)) is not None:
                probabilities = await MODEL_POOL.run(self._classifier.probabilities, window)
                if any(probabilities[label] >= self._settings.threshold for label in self._settings.labels):
                    raise BlockedError("classifier")

    async def _check_with_service(self, request: PipelineRequest, texts: list[str], service: HttpService) -> None:
        """Calls a service in the form of OpenAI's moderation API."""
        if request.is_sensitive and not self._settings.trusted:
            raise StageError("the request is sensitive, and its endpoint may not see such text")
        reply = await service.post({"input": texts})
        results = reply.get("results") if isinstance(reply, dict) else None
        flags = []
        if isinstance(results, list):
            flags = [result.get("flagged") if isinstance(result, dict) else None for result in results]
        if any(flag is True for flag in flags):
            raise BlockedError("endpoint")
        if len(flags) != len(texts) or any(flag is not False for flag in flags):
            raise StageError(
                'its endpoint must answer {"results": [{"flagged": false}]}, with one result for each input'
            )

    async def _check_with_model(self, request: PipelineRequest, texts: list[str], model: str) -> None:
        """Calls a model that answers `safe` or `unsafe`, as Llama Guard does."""
        if not model_may_see(request, model, self._sensitive_model):
            raise StageError("the request is sensitive, and its model may not see such text")
        messages = [{"role": "user", "content": "\n\n".join(texts)}]
        reply = await query_model(request, model, messages, purpose="guardrail", max_tokens=_VERDICT_MAX_TOKENS)
        verdict = re.match(r"(?i)\W*(?:safety:\s*)?((?:un)?safe)\b", reply)
        if verdict is None:
            raise StageError(f"{model} answered neither safe nor unsafe")
        if verdict[1].lower() == "unsafe":
            raise BlockedError("model")


def _split_for_topics(text: str) -> list[str]:
    """Returns a short text whole, the sentences at its ends, where a question usually is, and all of them in groups."""
    sentences = [sentence for sentence in _SENTENCE_END.splititer(text, concurrent=True) if sentence.strip()]
    pieces = [text] if len(text) <= _MAX_WHOLE_TEXT_LENGTH else []
    pieces += sentences[-2:] + sentences[:2]
    group_size = math.ceil(len(sentences) / _MAX_SENTENCE_GROUPS)
    for start in range(0, len(sentences), group_size):
        pieces.append(" ".join(sentences[start : start + group_size]))
    return list(dict.fromkeys(pieces))


async def _next_window(windows: Iterator[str], text: str) -> str | None:
    """Takes the next window of a text. For a long text that runs on a thread, since it needs the tokenizer."""
    if len(text) < _MAX_LENGTH_TOKENIZED_ON_LOOP:
        return next(windows, None)
    return await MODEL_POOL.run(next, windows, None)
