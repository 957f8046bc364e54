"""Levels from a run's records. A steady run is one level, and a load that changes is several."""

import itertools
import math
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from trilemma.analysis.generator import check_generator
from trilemma.analysis.sample import RequestSample
from trilemma.errors import InputError
from trilemma.plan.evidence import MOST_FAILED, Evidence, Lengths
from trilemma.plan.levels import Level, figures_of
from trilemma.records.manifest import Manifest
from trilemma.records.reading import Timeline
from trilemma.records.record import Failure, Phase
from trilemma.records.table import Floats, Mask, Table
from trilemma.twin.settings import ServerProfile

_FEWEST, _FEWEST_IN_A_SLICE, _MOST_SLICES = 3, 100, 8
_SHORTEST_STRETCH, _MOST_STRETCHES = 25, 2000
_LIFETIMES_BEFORE = 3
_SPENT_CPU = 0.85
_SAME_TRAFFIC = 1.25  # the server's count of input tokens is within this factor of ours, if it counted only this run
_TEMPLATE_SHARE = 0.05  # a chat template's tokens hit the cache too
_IDENTITY = ("model_size", "precision", "accelerator", "server", "batch_policy")


def run_levels(
    table: Table, manifest: Manifest, source: str, replicas: int, most: int, timeline: Timeline | None = None
) -> Evidence:
    """`most` requests are what a simulation of each level should take."""
    sample = RequestSample(table.select(~table.in_phase(Phase.COLD)), manifest)
    evidence = Evidence(source, replicas=replicas, server=_server(sample), url=manifest.settings.get("url"))
    evidence.engine = manifest.engine
    models = {entry.settings.get("model") for entry in manifest.segments}
    if len(models) > 1:
        evidence.notes.append(f"{source} is left out: its segments use different models, and a twin is of one.")
    elif sample.failed.sum() > MOST_FAILED * sample.sent.sum() or (len(table) and not sample.succeeded.any()):
        evidence.failing.append(f"{int(sample.failed.sum()):,} of {int(sample.sent.sum()):,}")
    elif (manifest.generator.peak_cpu or 0) > _SPENT_CPU and any(check_generator(sample)):
        evidence.notes.append(f"{source} is left out: the load generator could not keep up.")
    elif sample.ok.sum() < _FEWEST:
        evidence.notes.append(f"{source} is left out: it has under {_FEWEST} measured requests.")
    else:
        run = _Run(sample, replicas, timeline or Timeline())
        slices = list(_telling_stretches(sample) if manifest.gateway else _slices(sample))
        for number, rows in enumerate(slices, 1):
            name = source if len(slices) == 1 else f"{source}, part {number}"
            evidence.levels.append(run.level(name, source, rows, most))
        evidence.lengths += run.lengths()
        if (sample.estimated & sample.ok).any():
            evidence.assumed.append("The server gave no token counts for some replies, so theirs are estimates.")
    return evidence


def route_levels(
    table: Table, manifest: Manifest, source: str, wanted: str | None, replicas: int, most: int
) -> list[Evidence]:
    """Of a gateway's run. Each back end of a pool is taken as one more replica of the same kind."""
    routes, table = manifest.gateway.routes if manifest.gateway else {}, table.as_back_ends_saw_it()
    picked = {name: route for name, route in routes.items() if wanted in (None, name, route.backend, route.pool)}
    picked = {name: route for name, route in picked.items() if route.generates} or picked
    if len({(route.pool, route.model) for route in picked.values()}) != 1:
        names = ", ".join(repr(name) for name in list(picked or routes)[:20]) or "none"
        raise InputError(f"a twin is of one model in one pool; name one with --route. {source} has: {names}")
    found = []
    for name, route in picked.items():
        settings = {"model": route.model, "url": route.url} | ({} if route.generates else {"api": "embeddings"})
        own = msgspec.structs.replace(manifest, segments=[], settings=settings)
        rows = table.on_route(name) & ~table.ended_with(Failure.REJECTED)
        found.append(run_levels(table.select(rows), own, f"{source}, {name}", replicas, most // len(picked) + 1))
    return found


def _server(sample: RequestSample) -> ServerProfile:
    manifest = sample.manifest
    models = [manifest.settings.get("model"), *(entry.settings.get("model") for entry in manifest.segments)]
    return ServerProfile(
        model=next(filter(None, (*models, manifest.settings.get("function"))), None),
        executor={name: fact for name, fact in manifest.executor.items() if name in _IDENTITY},
        simulated=manifest.source == "simulated",
        streams=bool((~np.isnan(sample.table["ttft_ms"][sample.ok])).any()),
        generates=manifest.settings.get("api") != "embeddings",
    )


def _slices(sample: RequestSample) -> Iterator[Mask]:
    manifest, starts = sample.manifest, sample.table["start_s"]
    count = 1
    if manifest.stages or manifest.settings.get("trace"):
        count = max(1, min(_MOST_SLICES, int(sample.ok.sum()) // _FEWEST_IN_A_SLICE))
    edges = np.linspace(starts[sample.ok].min(), starts[sample.ok].max() + 1e-6, count + 1)
    if 1 < len(manifest.stages) <= _MOST_SLICES and all(s.rate_from == s.rate_to for s in manifest.stages):
        edges = sample.window_s[0] + np.array([0.0, *(stage.end_s for stage in manifest.stages)])
    for first, last in itertools.pairwise(edges):
        if (rows := sample.ok & (starts >= first) & (starts < last)).sum() >= _FEWEST:
            yield rows


def _telling_stretches(sample: RequestSample) -> Iterator[Mask]:
    """Production's mean load and lengths hardly move, so the short stretches at their extremes stand for it.

    They are picked by what arrived, never by how it fared, which would bias the twin.
    """
    table, places = sample.table, np.flatnonzero(sample.ok)
    size = max(_SHORTEST_STRETCH, len(places) // _MOST_STRETCHES)
    if (count := len(places) // size) < 2:
        yield sample.ok
        return
    stretches = places[: count * size].reshape(count, size)
    inputs, outputs = (_known(table, side)[stretches].mean(axis=1) for side in ("input", "output"))
    work = outputs / np.maximum(np.ptp(table["start_s"][stretches], axis=1), 1e-3)
    marks = ((work, (0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 1)), (inputs, (0, 0.05, 0.95, 1)))
    for number in sorted({np.argsort(own)[round(share * (count - 1))] for own, shares in marks for share in shares}):
        rows = np.zeros(len(table), np.bool_)
        rows[stretches[number]] = True
        yield rows


class _Run:
    def __init__(self, sample: RequestSample, replicas: int, timeline: Timeline) -> None:
        table = sample.table
        self._sample, self._replicas = sample, replicas
        self.inputs, self.outputs = (_known(table, side) for side in ("input", "output"))
        self._sent_ms = table["start_s"] * 1000 + table["held_ms"]
        self._served = sample.succeeded | sample.cancelled | ~np.isnan(table["ttft_ms"])
        self._clients = sample.manifest.settings.get("concurrency") if np.isnan(table["turn"]).all() else None
        self._timeline = timeline
        self._openings = _openings(sample)
        self._shared = _cacheable(sample, self._openings)
        self._cached = table["cached_tokens"]
        if np.isnan(self._cached).all():
            self._cached = self._counted_hits()

    def _rise(self, counter: str, start_s: float, end_s: float) -> float | None:
        """Returns how much one of the server's counters rose. Behind a balancer, each reading may be another's."""
        if self._replicas > 1:
            return None
        return self._timeline.rise(counter, *self._timeline.widened(counter, start_s, end_s))

    def _counted_hits(self) -> Floats:
        """Deals the hits on the server's counter out to the requests, or returns NaN if it did not count this run."""
        end_s = float(self._sample.end_s[self._served].max())
        hits = self._rise("server_cache_hits_total", 0.0, end_s)
        queries = self._rise("server_cache_queries_total", 0.0, end_s)
        sent = float(self.inputs[self._served].sum())
        if hits is None or not queries or not 1 / _SAME_TRAFFIC < queries / sent < _SAME_TRAFFIC:
            return np.full(len(self.inputs), np.nan)
        hits *= sent / queries
        possible = float(self._shared[self._served].sum())
        if hits <= possible + _TEMPLATE_SHARE * sent:
            return self._shared * min(1.0, hits / max(1.0, possible))
        rest = self.inputs - self._shared  # the prompts repeated in a way that their records do not tell
        return self._shared + rest * min(1.0, (hits - possible) / (sent - possible))

    def lengths(self) -> Iterator[Lengths]:
        sample = self._sample
        is_text = np.full(len(sample.table), _is_estimated(sample.manifest.settings))
        for own in sample.manifest.segments:
            is_text[sample.table.in_segment(own.name)] = _is_estimated(own.settings)
        for kind in (False, True):
            if (rows := sample.ok & (is_text == kind)).any():
                asked, limit = (np.nan_to_num(sample.table[f"asked_{own}_tokens"][rows]) for own in ("input", "output"))
                yield Lengths(asked.mean(), limit.mean(), self.inputs[rows].mean(), self.outputs[rows].mean(), kind)

    def level(self, name: str, source: str, rows: Mask, most: int) -> Level:
        """The requests around those that are measured are replayed too, since they shared the server."""
        table, sent_ms, replicas = self._sample.table, self._sent_ms, self._replicas
        life_ms = float(np.quantile(table["e2e_ms"][rows], 0.95))
        opens = sent_ms[rows].min()
        enough = max(most * replicas, int((rows & (sent_ms < opens + 2 * life_ms)).sum()))
        rows = rows & (np.cumsum(rows) <= enough)
        closes = sent_ms[rows].max()
        around = self._served & (sent_ms >= opens - _LIFETIMES_BEFORE * life_ms) & (sent_ms <= closes + life_ms)
        picked = np.flatnonzero(around)
        picked = picked[np.argsort(sent_ms[picked], kind="stable")]
        clients = self._clients and max(1, round(self._clients / replicas))
        picked = picked[:: max(1, round(self._clients / clients)) if self._clients and clients else replicas]
        first, stop = (int(np.searchsorted(sent_ms[picked], at)) for at in (opens, closes + 1e-9))
        if first == stop:  # fewer requests than replicas
            picked, first, stop, clients = np.flatnonzero(rows)[:1], 0, 1, 1
        latencies = {metric: (table[f"{metric}_ms"] - table["held_ms"])[rows] for metric in ("ttft", "e2e")}
        level = Level(
            name=name,
            source=source,
            inputs=self.inputs[picked],
            outputs=self.outputs[picked],
            concurrency=clients,
            most_requests=len(picked),
            counted=(first, stop),
            requests=int(rows.sum()),
            measured=figures_of(latencies | {"tpot": self._sample.per_request("tpot")[rows]}),
        )
        if self._sample.manifest.gateway:  # its stretches are short, and those around them would blur their lengths
            level.typical = slice(first, stop)
        if replicas == 1:
            unshared = self.inputs - np.fmax(np.nan_to_num(table["shared_tokens"]), self._cached)
            level.most_decoding, level.most_kv_tokens = _fullest_batch(self._sample, around, unshared, self.outputs)
        preemptions = self._rise("server_preemptions_total", opens / 1000, float(self._sample.end_s[rows].max()))
        level.was_preempted = bool(preemptions)
        if not np.isnan(self._cached[picked]).all():
            level.cached = np.nan_to_num(self._cached[picked])
        if self._shared[picked].any():
            level.shared = self._shared[picked]
            level.openings = self._openings[picked]
        if not clients:
            level.sends_ms = sent_ms[picked] - sent_ms[picked[0]]
            span_ms = max(closes - opens, life_ms if closes == opens else 0, 1e-3)
            level.rate = 1000 * (level.requests - 1) / span_ms / replicas
            if (drain_ms := float(np.ptp((sent_ms + table["e2e_ms"])[rows]))) > 1.1 * span_ms + life_ms / 2:
                level.rate *= span_ms / drain_ms  # it was overloaded, and served fewer than arrived
        if self._sample.manifest.gateway:  # a stretch may be shorter than its requests, so this is by Little's law
            ends_ms = sent_ms + table["e2e_ms"] - table["held_ms"]
            moments = np.sort((sent_ms + ends_ms)[rows] / 2)
            others = np.searchsorted(np.sort(sent_ms[around]), moments) - np.searchsorted(
                np.sort(ends_ms[around]), moments
            )
            level.rate = 1000 * max(0.01, float(others.mean()) - 1) / float(latencies["e2e"].mean()) / replicas
        return level


def _is_estimated(settings: Mapping[str, object]) -> bool:
    return bool(settings.get("prompts")) and not settings.get("tokenizer")


def _openings(sample: RequestSample) -> Floats:
    """Returns the segment of each request whose shared tokens are that segment's opening, and NaN for the others."""
    table = sample.table
    if sample.manifest.settings.get("trace"):  # its blocks are shared in any pattern
        return np.full(len(table), np.nan)
    is_opening = np.isnan(table["turn"]) & (table["shared_tokens"] > 0)
    return np.where(is_opening, np.nan_to_num(table["segment"]), np.nan)


def _cacheable(sample: RequestSample, openings: Floats) -> Floats:
    """Returns the tokens that each request could find cached. Of an opening, that is what earlier requests sent."""
    shared = np.nan_to_num(sample.table["shared_tokens"])
    order = np.argsort(sample.table["start_s"], kind="stable")
    for opening in np.unique(openings[~np.isnan(openings)]):
        rows = order[openings[order] == opening]
        sent_before = np.concatenate([[0.0], np.maximum.accumulate(shared[rows])[:-1]])
        shared[rows] = np.minimum(shared[rows], sent_before)
    return shared


def _fullest_batch(sample: RequestSample, rows: Mask, inputs: Floats, outputs: Floats) -> tuple[int, int]:
    """Returns the most requests that decoded at one moment, and about the most tokens that they held.

    A token's time is left off either end, so that one request's last step is not taken for another's first.
    """
    table, rows = sample.table, rows & (sample.table["gap_count"] > 2)
    first_ms, gap_ms = (table["start_s"] * 1000 + table["ttft_ms"])[rows], sample.per_request("tpot")[rows]
    began = first_ms + gap_ms
    ended = first_ms + table["gap_sum_ms"][rows] - gap_ms
    order = np.argsort(np.concatenate([began, ended]), kind="stable")

    def peak(weights: Floats) -> int:
        return round(float(np.cumsum(np.concatenate([weights, -weights])[order]).max(initial=0)))

    return peak(np.ones(len(began))), peak((inputs + outputs / 2)[rows])


def _known(table: Table, side: str) -> Floats:
    counted, asked = table[f"{side}_tokens"], table[f"asked_{side}_tokens"]
    return np.asarray(np.fmax(1, np.where(np.isnan(counted), asked, counted)))


def with_counting(server: ServerProfile, lengths: list[Lengths]) -> ServerProfile:
    """How the server's token counts follow from those that were asked for."""
    if not (known := [row for row in lengths if row.asked]):
        return server
    asked, limits, given, made, is_text = np.array(known).T
    text = is_text > 0
    ratio, extra = (1.0, 0.0) if text.all() else _line(asked[~text], given[~text])
    of_text = float(np.clip((given[text] - extra).sum() / asked[text].sum(), 0.01, 100)) if text.any() else None
    share = float(made.sum() / limits.sum()) if limits.all() else 1.0
    return msgspec.structs.replace(
        server,
        token_ratio=round(ratio, 4),
        text_ratio=of_text and round(of_text, 4),
        template_tokens=round(extra, 1) + 0.0,
        output_share=math.ceil(share * 100) / 100,
    )


def _line(asked: Floats, given: Floats) -> tuple[float, float]:
    ratio, extra = 1.0, float((given - asked).mean())
    if asked.max() > 1.5 * asked.min():
        ratio, extra = np.polyfit(asked, given, 1).tolist()
    if not 0.2 < ratio < 5 or extra < -2:
        ratio, extra = float(np.clip(given.sum() / asked.sum(), 0.01, 100)), 0.0
    return ratio, extra
