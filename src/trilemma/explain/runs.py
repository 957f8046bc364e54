"""A run's measured requests as root spans, which the server's spans join by `traceparent`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from trilemma.errors import InputError
from trilemma.explain import attributes as named
from trilemma.explain.span import Kind, Span
from trilemma.explain.span_billing import BILLING, billing_attribute
from trilemma.records.folder import RECORDS
from trilemma.records.manifest import Manifest
from trilemma.records.record import Failure, Phase, Record
from trilemma.records.tracing import ids_of

_CLIENT, _TOTALS, _ROUNDING = "trilemma bench", ("total", "app"), 1.02
_OF_AN_ENGINE = {"load": "server_load_ms", "queue": "server_queue_ms", "prefill": "server_prefill_ms"}
_OF_AN_ENGINE["decode"] = "server_decode_ms"
_decode = msgspec.json.Decoder(Record, strict=False).decode


class Run:
    """`joined` are the ids of the traces for which the server gave spans. `timed` counts the other requests for which
    it gave only durations, by whether those could be `laid` end to end."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.manifest, self._file, self._salt = manifest, folder / RECORDS, str(manifest.seeds.get("salt"))
        self.ids = {ids_of(self._salt, own)[0] for own in self._records()}
        self.joined, self.timed = set[str](), Counter[str]()
        if not self.ids:
            raise InputError(f"{folder} has no measured request")

    def spans(self) -> Iterator[list[Span]]:
        for record in self._records():
            trace, own_id = ids_of(self._salt, record)
            start = round(self.manifest.started_unix * 1e6 + record.start_s * 1e6) * 1000
            name = record.segment or "request"
            root = Span(trace, own_id, "", name, start, start + round(record.e2e_ms * 1e6), _CLIENT, Kind.CLIENT)
            root.failed, root.attributes = record.error is not None, self._attributes(record)
            inside = [] if trace in self.joined else list(self._durations(root, record))
            if self.joined and trace not in self.joined:
                root.name += " (no spans)"
            yield [root, *inside]

    def _records(self) -> Iterable[Record]:
        """A torn last line is left out."""
        try:
            with self._file.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    try:
                        record = _decode(line.removeprefix(b"\xef\xbb\xbf"))
                    except (ValueError, RecursionError) as error:
                        if line.strip() and line.endswith(b"\n"):
                            raise InputError(f"{self._file}, line {number}: it is damaged: {error}") from None
                        continue
                    if record.phase is Phase.MEASURE and record.error is not Failure.CANCELLED:
                        yield record
        except OSError as error:
            raise InputError(f"cannot read {self._file}: {error.strerror}") from None

    def _attributes(self, record: Record) -> dict[str, object]:
        segment = next((own.settings for own in self.manifest.segments if own.name == record.segment), {})
        found: dict[str, object] = {named.OPERATION: "request"}
        found[named.MODEL] = segment.get("model") or self.manifest.settings.get("model")
        found[named.FIRST_TOKEN_S] = None if record.ttft_ms is None else record.ttft_ms / 1000
        if not record.tokens_estimated:
            found |= {named.INPUT: record.input_tokens, named.OUTPUT: record.output_tokens}
            found |= {named.CACHED: record.cached_tokens, named.WRITTEN: record.cache_write_tokens}
            found[named.REASONING] = record.reasoning_tokens
            found[BILLING] = billing_attribute(record)
        return found

    def _durations(self, root: Span, record: Record) -> Iterator[Span]:
        """They come without starts. If they fit in the request they are laid in turn, and else they have no place."""
        engine = {name: ms for name, field in _OF_AN_ENGINE.items() if (ms := getattr(record, field)) is not None}
        given = record.server_timing or engine
        parts = {name: ms for name, ms in given.items() if name.lower() not in _TOTALS} or given
        within_ms = min([record.e2e_ms, *(ms for name, ms in given.items() if name not in parts)])
        fits, at = sum(parts.values()) <= within_ms * _ROUNDING, root.start_ns
        self.timed["laid" if fits else "overlapping"] += bool(parts)
        for number, (name, ms) in enumerate(parts.items()):
            span = Span(
                root.trace, f"{root.id}.{number}", root.id, name, at, at + round(ms * 1e6), _CLIENT, placed=fits
            )
            span.attributes = {named.OPERATION: "chat"} if given is engine and name in ("prefill", "decode") else None
            at = min(span.end_ns, root.end_ns) if fits else at
            span.end_ns = at if fits else span.end_ns
            yield span
