"""The guardrail stage, after the local rules: denied topics, and then a classifier, an endpoint or a model."""

import math
import re
from collections import OrderedDict
from collections.abc import Coroutine, Iterable, Iterator
from typing import Any

import numpy as np
import regex

from trilemma.errors import InputError, suggestion
from trilemma.pipeline import settings
from trilemma.pipeline.asking import ask, may_see
from trilemma.pipeline.cache.keys import digest_of
from trilemma.pipeline.hosts import BlockedError, StageError
from trilemma.pipeline.steps import together
from trilemma.pipeline.threads import QUICK, vector_of
from trilemma.pipeline.turn import REPLY_ROLES, Turn, text_in
from trilemma.wire.ask import SYSTEM_ROLES

_REMEMBERED, _LONGEST_VERDICT = 10_000, 40
_LONGEST_WHOLE, _MOST_PIECES = 2000, 64
_SENTENCE_END = regex.compile(r"(?<=[.!?\u3002])\s+|\n\s*\n")  # unlike re, it lets go of the GIL
_WITHHELD = "the request is sensitive, and its {} may not see such text"


class Guardrail:
    """It reads every message of the user's that the model will see, since a client writes its own history."""

    def __init__(self, own: settings.Guardrail, embedder_name: str, sensitive_model: str | None) -> None:
        self._own, self._sensitive_model, self._passed = own, sensitive_model, OrderedDict[str, None]()
        if own.topics:
            from trilemma.pipeline.models.encoders import embedder

            self._embedder = embedder(embedder_name)
            self._topics = [name for name, examples in own.topics.items() for _ in examples]
            self._examples = np.array([self._embedder.embed(text) for each in own.topics.values() for text in each])
        if own.classifier:
            from trilemma.pipeline.models.encoders import classifier

            self._classifier = classifier(own.classifier)
            known = self._classifier.labels
            if strays := [label for label in own.labels if label not in known] or not own.labels:
                word = strays[0] if isinstance(strays, list) else ""
                raise InputError(
                    f"guardrail.labels: name those of the classifier that block; {suggestion(word, known)}"
                )
        if own.endpoint:
            from trilemma.pipeline.services import Service

            self._endpoint = Service(own.endpoint)

    async def check(self, turn: Turn) -> None:
        texts = (text_in(own) for own in turn.messages if own["role"] not in (*SYSTEM_ROLES, *REPLY_ROLES))
        keys = {text: digest_of([turn.asker.tenant, text]) for text in (*texts, turn.standalone or "") if text.strip()}
        if not (new := [text for text, key in keys.items() if key not in self._passed]):
            return
        for text in reversed(new) if self._own.topics else ():
            await self._by_topic(turn, text)
        await together(self._others(turn, new))
        self._passed.update(dict.fromkeys(keys[text] for text in new))
        while len(self._passed) > _REMEMBERED:
            self._passed.popitem(last=False)

    async def run(self) -> None:
        if self._own.endpoint:
            await self._endpoint.stay_open()

    def _others(self, turn: Turn, texts: list[str]) -> Iterator[Coroutine[Any, Any, None]]:
        if self._own.classifier:
            yield self._by_classifier(texts)
        if self._own.endpoint:
            yield self._by_endpoint(turn, texts)
        if self._own.model:
            yield self._by_model(turn, texts, self._own.model)

    async def _by_topic(self, turn: Turn, text: str) -> None:
        """Each sentence too, since other text around it would water it down."""
        pieces = _pieces_of(text) if len(text) <= _LONGEST_WHOLE else await QUICK.run(_pieces_of, text)
        for piece in pieces:
            windows = self._embedder.network.windows(piece)
            while (window := await _next_of(windows, piece)) is not None:
                similarities = self._examples @ await vector_of(turn, self._embedder, window)
                if similarities.max() >= self._own.similarity:
                    raise BlockedError(self._topics[int(similarities.argmax())])

    async def _by_classifier(self, texts: list[str]) -> None:
        for text in texts:
            windows = self._classifier.network.windows(text)
            while (window := await _next_of(windows, text)) is not None:
                chances = await QUICK.run(self._classifier.chances, window)
                if any(chances[label] >= self._own.threshold for label in self._own.labels):
                    raise BlockedError("classifier")

    async def _by_endpoint(self, turn: Turn, texts: list[str]) -> None:
        """In the form of OpenAI's moderation API."""
        if turn.is_sensitive and not self._own.is_trusted:
            raise StageError(_WITHHELD.format("endpoint"))
        reply = await self._endpoint.post({"input": texts})
        results = reply.get("results") if isinstance(reply, dict) else None
        flags = (
            [own.get("flagged") if isinstance(own, dict) else None for own in results]
            if isinstance(results, list)
            else []
        )
        if any(own is True for own in flags):
            raise BlockedError("endpoint")
        if len(flags) != len(texts) or any(own is not False for own in flags):
            raise StageError(
                'its endpoint must answer {"results": [{"flagged": false}]}, with one result for each input'
            )

    async def _by_model(self, turn: Turn, texts: list[str], model: str) -> None:
        """As Llama Guard answers: safe, or unsafe."""
        if not may_see(turn, model, self._sensitive_model):
            raise StageError(_WITHHELD.format("model"))
        messages = [{"role": "user", "content": "\n\n".join(texts)}]
        reply = await ask(turn, model, "guardrail", messages, _LONGEST_VERDICT)
        if (verdict := re.match(r"(?i)\W*(?:safety:\s*)?((?:un)?safe)\b", reply)) is None:
            raise StageError(f"{model} answered neither safe nor unsafe")
        if verdict[1].lower() == "unsafe":
            raise BlockedError("model")


def _pieces_of(text: str) -> Iterable[str]:
    """Of a long text, sentences in groups, and those at its ends alone, which is where a question usually stands."""
    sentences = [sentence for sentence in _SENTENCE_END.splititer(text, concurrent=True) if sentence.strip()]
    size = math.ceil(len(sentences) / _MOST_PIECES)
    groups = (" ".join(sentences[at : at + size]) for at in range(0, len(sentences), size))
    return dict.fromkeys([*[text] * (len(text) <= _LONGEST_WHOLE), *sentences[-2:], *sentences[:2], *groups])


async def _next_of(windows: Iterator[str], text: str) -> str | None:
    """Cutting a long text takes a tokenizer's time."""
    return next(windows, None) if len(text) < 1000 else await QUICK.run(next, windows, None)
