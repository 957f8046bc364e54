"""The routing stage, which decides which plugins run and whether the small model may answer, and the trained router.

`router_training.py` writes the router's file.
"""

import itertools
import json
import math
import re
import statistics
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np

from trilemma.assistant.execution import MODEL_POOL, embed_once, model_may_see, query_model, run_concurrently
from trilemma.assistant.request import PipelineRequest, StageError, join_message_parts
from trilemma.assistant.settings import AssistantSettings, RoutingSettings
from trilemma.errors import InputError
from trilemma.quality.sandbox import compile_pattern
from trilemma.records.storage import read_document

if TYPE_CHECKING:
    import regex

    from trilemma.assistant.models import Vector

_PICKER_MAX_CHARACTERS = 4000  # of each question that it is shown
_PICKER_MAX_TOKENS = 200
_PICKER_PROMPT = (
    "You route one question, and do not answer it. You get a JSON object with the question, and the one before it if "
    'there was one. Reply with a JSON object. "plugins" lists those below that are needed to answer it. "hard" is true '
    "if it needs several steps of reasoning, or expert knowledge.\n\nPlugins:\n"
)


class RoutingStage:
    """Selects plugins and a model. It starts before the context stage is done, so it reads the original question."""

    def __init__(self, assistant: AssistantSettings, settings: RoutingSettings) -> None:
        plugins = assistant.plugins
        self._settings = settings
        self._plugins = plugins
        self._sensitive_model = assistant.sensitive_model
        self._patterns = {name: compile_pattern(plugin.pattern) for name, plugin in plugins.items() if plugin.pattern}
        self._hard_pattern = compile_pattern(settings.hard) if settings.hard else None
        self._descriptions = {name: plugin.description for name, plugin in plugins.items() if plugin.description}
        self._example_vectors: dict[str, Vector] = {}
        for name, plugin in plugins.items():
            if plugin.examples:
                from trilemma.assistant.models import load_embedder

                self._embedder = load_embedder(assistant.embedder)
                self._example_vectors[name] = np.array([self._embedder.embed(text) for text in plugin.examples])
        self._router = TrainedRouter(Path(settings.router)) if settings.router else None

    async def route(self, request: PipelineRequest) -> None:
        """Sets the request's `selected_plugins` and `is_easy`.

        A question is easy only if every configured method says so, so a failure leaves it to the large model.
        """
        question = request.question
        hard_votes: list[bool] = []
        if self._patterns or self._hard_pattern:
            plugins, is_hard = await MODEL_POOL.run(self._match_patterns, question)
            request.selected_plugins |= plugins
            hard_votes.append(is_hard)
        await run_concurrently(
            [self._route_by_embedding(request, question, hard_votes), self._route_by_picker(request, hard_votes)]
        )
        request.is_easy = bool(self._settings.small) and not any(hard_votes)

    def _match_patterns(self, question: str) -> tuple[set[str], bool]:
        """Returns the plugins whose pattern matches, and whether the pattern `hard` does."""
        deadline_s = self._settings.deadline_s
        until_s = time.monotonic() + deadline_s

        def matches(pattern: "regex.Pattern[str]") -> bool:
            left_s = max(until_s - time.monotonic(), 0.001)  # the package reads a negative timeout as none
            try:
                return pattern.search(question, concurrent=True, timeout=left_s) is not None
            except TimeoutError:
                raise StageError(f"its patterns ran for over {deadline_s:g} s") from None

        plugins = {name for name, pattern in self._patterns.items() if matches(pattern)}
        return plugins, self._hard_pattern is not None and matches(self._hard_pattern)

    async def _route_by_embedding(self, request: PipelineRequest, question: str, hard_votes: list[bool]) -> None:
        if self._example_vectors:
            vector = await embed_once(request, self._embedder, question)
            for name, examples in self._example_vectors.items():
                if (examples @ vector).max() >= self._plugins[name].similarity:
                    request.selected_plugins.add(name)
        if router := self._router:
            vector = await embed_once(request, router.embedder, question)
            hard_votes.append(await MODEL_POOL.run(router.needs_large, question, vector, self._settings.large_share))

    async def _route_by_picker(self, request: PipelineRequest, hard_votes: list[bool]) -> None:
        model = self._settings.picker
        if not model:
            return
        if not model_may_see(request, model, self._sensitive_model):
            if self._descriptions.keys() - request.selected_plugins:  # the answer may lack one that it would pick
                request.mark_degraded("skipped-routing")
            return
        reply = await query_model(
            request,
            model,
            self._picker_messages(request),
            purpose="routing",
            max_tokens=_PICKER_MAX_TOKENS,
            response_format=self._picker_response_format(),
        )
        try:
            choice = json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
            plugins = self._descriptions.keys() & choice.get("plugins", ())
            if not isinstance(choice["hard"], bool):
                raise TypeError
        except (ValueError, LookupError, TypeError, RecursionError):
            raise StageError(f"{model} did not answer with the JSON that it was asked for") from None
        request.selected_plugins |= plugins
        if self._router is None:  # a router that was trained on results knows better
            hard_votes.append(choice["hard"])

    def _picker_messages(self, request: PipelineRequest) -> list[dict[str, Any]]:
        """Shows the picker the plugins' descriptions, the user's last question, and the one before it."""
        user_messages = [message for message in request.fields["messages"] if message["role"] == "user"]
        questions = [join_message_parts(message)[:_PICKER_MAX_CHARACTERS] for message in reversed(user_messages[-2:])]
        task = json.dumps(dict(zip(("question", "before"), questions, strict=False)), ensure_ascii=False)
        plugins = "\n".join(f"- {name}: {description}" for name, description in self._descriptions.items()) or "(none)"
        return [{"role": "system", "content": _PICKER_PROMPT + plugins}, {"role": "user", "content": task}]

    def _picker_response_format(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._descriptions:
            fields["plugins"] = {"type": "array", "items": {"type": "string", "enum": list(self._descriptions)}}
        fields["hard"] = {"type": "boolean"}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return {"type": "json_schema", "json_schema": {"name": "route", "strict": True, "schema": schema}}


# The trained router

_ROUTER_FORMAT = "trilemma-router"
_ROUTER_FORMAT_VERSION = 1
_Weight = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class RouterFile(msgspec.Struct, kw_only=True):
    """A router's file: a linear model of what the large model gains on a question. It holds no prompt.

    `cuts` are the scores of the training rows at evenly spaced ranks, from the lowest to the highest.
    """

    format: str = _ROUTER_FORMAT
    format_version: int = _ROUTER_FORMAT_VERSION
    trilemma_version: str | None = None
    embedder: str
    rows: int
    large_share: Annotated[float, msgspec.Meta(ge=0, le=1)]  # the share of questions for the large model
    text_weights: dict[str, _Weight]
    vector_weights: list[_Weight]
    probe: list[_Weight]  # the embedder's vector of a fixed text, by which it is recognized
    cuts: Annotated[list[_Weight], msgspec.Meta(min_length=2)]


def read_router(file: Path) -> RouterFile:
    """Reads a router's file. Raises InputError if it is missing or damaged."""
    if not file.is_file():
        raise InputError(f"expected a router's file, and {file} is not one; `trilemma router` writes one")
    router = read_document(file, RouterFile, _ROUTER_FORMAT, _ROUTER_FORMAT_VERSION)
    has_all_weights = len(router.vector_weights) == len(router.probe) and router.text_weights.keys() == set(FEATURES)
    if not has_all_weights or router.cuts != sorted(router.cuts):
        raise InputError(f"{file} is damaged: its weights or cuts are not those of a router; run `trilemma router`")
    return router


class TrainedRouter:
    """Predicts whether a question needs the large model. Calls are quick, and may come from several threads."""

    def __init__(self, file: Path) -> None:
        from trilemma.assistant.models import load_embedder

        trained = read_router(file)
        self.embedder = load_embedder(trained.embedder)
        self.large_share = trained.large_share
        if not self.embedder.matches_probe(trained.probe):
            cause = f"{self.embedder.name} gives other vectors than when {file} was trained"
            raise InputError(f"{cause}; run `trilemma router` again")
        self._text_weights = np.array([trained.text_weights[name] for name in FEATURES])
        self._vector_weights = np.array(trained.vector_weights)
        self._cuts = np.array(trained.cuts)
        self._ranks = np.linspace(0, 1, len(self._cuts))

    def needs_large(self, question: str, vector: "Vector", large_share: float | None = None) -> bool:
        """Returns whether the question is among the `large_share` of training questions that gain the most."""
        share = self.large_share if large_share is None else large_share
        if not 0 < share < 1:
            return share >= 1
        score = vector @ self._vector_weights + extract_features(question) @ self._text_weights
        return bool(score > np.interp(1 - share, self._ranks, self._cuts))


# What the router reads from a question beside its embedding. Each feature is quick to count.

_MAX_FEATURE_CHARACTERS = 8000  # past these, only the length counts
_MAX_MEAN_WORD_LENGTH = 12
_MAX_COMPRESSION_RATIO = 1.5
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def extract_features(question: str) -> list[float]:
    """Returns the values of `FEATURES` for a question."""
    text = question[:_MAX_FEATURE_CHARACTERS]
    return [math.log1p(len(question)), *(measure(text) for measure in _TEXT_FEATURES.values())]


def _log_count(pattern: str, flags: int = re.IGNORECASE) -> Callable[[str], float]:
    """Returns a feature that is the logarithm of the number of matches."""
    find = re.compile(pattern, flags).findall
    return lambda text: math.log1p(len(find(text)))


def _digit_share(text: str) -> float:
    return math.sqrt(sum(map(len, _NUMBER.findall(text))) / max(len(text), 1))


def _mean_word_length(text: str) -> float:
    words = re.findall(r"[^\W\d]+", text)
    return min(sum(map(len, words)) / max(len(words), 1), _MAX_MEAN_WORD_LENGTH)


def _distinct_word_share(text: str) -> float:
    words = text.lower().split()
    return len(set(words)) / max(len(words), 1)


def _lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()] or [""]


def _line_overlap(text: str) -> float:
    """Returns how alike adjacent lines are, since choices that differ in a word or two are hard to tell apart."""
    pairs = itertools.pairwise(set(line.lower().split()) for line in _lines(text))
    return statistics.fmean([len(a & b) / len(a | b) for a, b in pairs] or [0])


def _compression_ratio(text: str) -> float:
    data = text.encode(errors="replace")
    return min(len(zlib.compress(data)) / max(len(data), 1), _MAX_COMPRESSION_RATIO)


# A router's file stores its weights under these names.
_TEXT_FEATURES: dict[str, Callable[[str], float]] = {
    "sentences": _log_count(r"[.?!](?:\s|$)"),
    "lines": _log_count(r"\n"),
    "commas": _log_count(r",\s"),
    "numbers": _log_count(_NUMBER.pattern),
    "digit_share": _digit_share,
    "fractions": _log_count(r"\d[./]\d|%|\b(?:percent|half|thirds?|quarters?|fourths?|fifths?)\b"),
    "operators": _log_count(r"[=+*^<>\\{}_]"),
    "brackets": _log_count(r"[(\[]"),
    "comparisons": _log_count(r"\b(?:than|twice|times|as (?:many|much)|more|less|fewer|most|least|best)\b"),
    "conditions": _log_count(r"\b(?:if|when|unless|after|before|then|while|until|but|however)\b"),
    "negations": _log_count(r"\b(?:not|no|never|none|neither|except|false|wrong)\b|n't"),
    "word_length": _mean_word_length,
    "variety": _distinct_word_share,
    "longest_line": lambda text: math.log1p(max(map(len, _lines(text)))),
    "usual_line": lambda text: math.log1p(statistics.median(map(len, _lines(text)))),
    "line_overlap": _line_overlap,
    "density": _compression_ratio,
    "working_out": _log_count(
        r"\b(?:calculate|compute|find|how (?:many|much|long|far|fast)|solve|probability|value|total|approximately"
        r"|prove)\b"
    ),
    "names": _log_count(r"(?<=[a-z] )[A-Z][a-z]", 0),
}
FEATURES = ("length", *_TEXT_FEATURES)
