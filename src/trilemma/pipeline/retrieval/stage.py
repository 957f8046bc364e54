"""Retrieval as a plugin: a search of the index as it now stands, and reranking within a time budget."""

import asyncio
import contextlib
import time
from pathlib import Path

from trilemma.errors import InputError
from trilemma.pipeline import settings
from trilemma.pipeline.hosts import StageError
from trilemma.pipeline.models.encoders import classifier
from trilemma.pipeline.retrieval.passages import Passage, Reader
from trilemma.pipeline.retrieval.reranking import DEPTH, rerank
from trilemma.pipeline.retrieval.search import Index, version_of
from trilemma.pipeline.steps import spanned
from trilemma.pipeline.story import Effect
from trilemma.pipeline.threads import QUICK, SLOW, vector_of
from trilemma.pipeline.turn import Finding, Turn
from trilemma.policy.ladder import Relief
from trilemma.workload.tokenizer import estimate_tokens

_POLL_S, _RESTS = 0.5, 2  # while an index is being written, loading it takes a third of the time at most
_A_PASSAGE_S = 0.15  # for the one that is being scored when the budget ends


class Retrieval:
    def __init__(self, name: str, own: settings.Retrieval) -> None:
        self._name, self._own, self._folder = name, own, Path(own.index)
        self._index: Index | None = Index(self._folder)
        self._reranker, self._cause = classifier(own.reranker) if own.reranker else None, ""

    def edition(self) -> str:
        return self._index.version if self._index else "unreadable"

    async def run(self) -> None:
        """An index that can no longer be read is not served from memory, since it may have lost a permission."""
        while True:
            began_s = time.monotonic()
            try:
                if await asyncio.to_thread(version_of, self._folder) != self.edition():
                    self._index = await asyncio.to_thread(Index, self._folder)
            except InputError as error:
                self._index, self._cause = None, str(error)
            await asyncio.sleep(max(_POLL_S, _RESTS * (time.monotonic() - began_s)))

    async def consult(self, turn: Turn) -> list[Finding]:
        own, index, asker = self._own, self._index, turn.asker
        if index is None:
            raise StageError(self._cause)
        if not turn.query.strip():
            return []
        depth = max(own.passages, own.rerank_depth or DEPTH) if self._reranker else own.passages
        with spanned(turn, "search"):
            vector, reader = await vector_of(turn, index.embedder, turn.query), Reader(*asker[:3])
            passages = await QUICK.run(index.search, turn.query, vector, reader, depth)
        if self._reranker and len(passages) > 1:
            passages = await self._reranked(turn, passages)
        return [Finding(self._name, p.text, p.label, p.url or None, p.source) for p in passages[: own.passages]]

    async def _reranked(self, turn: Turn, passages: list[Passage]) -> list[Passage]:
        """It is not begun if others would keep it waiting past its budget, since half a reranking is half wasted."""
        assert self._reranker is not None
        budget_s, wait_s = self._own.rerank_s, SLOW.backlog_s
        if Relief.NO_RERANKING in turn.reliefs or (wait_s and wait_s + SLOW.usual_s > budget_s):
            turn.degrade(Relief.NO_RERANKING)
            return passages
        until_s, ordered, scored = [time.monotonic() + budget_s], passages, 0
        with spanned(turn, "rerank") as span, contextlib.suppress(TimeoutError):
            try:
                async with asyncio.timeout(budget_s + _A_PASSAGE_S):
                    ordered, scored = await SLOW.run(
                        rerank, self._reranker, turn.query, passages, lambda: time.monotonic() > until_s[0]
                    )
            finally:
                until_s[0] = 0.0  # so that the thread stops if the request is gone
        if scored < len(passages):
            turn.degrade("partial-reranking" if scored > 1 else Relief.NO_RERANKING)
        before, after = (sum(estimate_tokens(p.text) for p in own[: self._own.passages]) for own in (passages, ordered))
        effect = turn.story.effects.setdefault("reranking", Effect())
        effect.added_ms += (turn.clock() - span.began_s) * 1000
        turn.tokens_spared += before - after
        return ordered
