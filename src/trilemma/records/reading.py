"""Reads a stored run's requests, scores and timeline, and reads a gateway's folder of rotated runs as one run.

requests.jsonl is the large one, and is read in blocks for speed. Its inter-token gaps outnumber all its other values a
hundred to one, so they go from text to an array on a second thread, without ever being Python objects. A block that is
unusual in any way is decoded line by line instead, which also finds the line to name in an error.

A kill can tear the last line of requests.jsonl or timeline.jsonl. That line is left out. Any other damage is an error.

A record is written when its request ends. A run that was killed, or is still open, therefore lacks the requests that
were in flight at its end, and those are the slow ones. Its records are a fair sample only of what arrived before the
oldest open request. A recording gap is a period of arrival times for which the records are not a fair sample.
"""

import contextlib
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.files.text import open_stored, open_stored_bytes
from trilemma.records.manifest import Checkpoint, GatewayInfo, Manifest, RunEnding, Window, merge_costs
from trilemma.records.record import MAX_COUNT, Count, Failure, Phase, QualityCheck, Record, Share
from trilemma.records.storage import MANIFEST_FILE, RunReader, write_atomically
from trilemma.records.table import (
    CHECK_CODES,
    ERROR_CODES,
    FILE_COLUMN,
    SCORE_COLUMNS,
    BatchGaps,
    ColumnBuilder,
    Floats,
    Ints,
    RecordingGap,
    RecordingGapCause,
    Table,
)

SCORES_FILE = "scores.jsonl"
TIMELINE_FILE = "timeline.jsonl"

_BLOCK_BYTES = 2**20
_BLOCKS_AHEAD = 3  # how far decoding may run ahead of the thread that parses the gaps
_MAX_RECORD_BYTES = 256 * 10**6
_MAX_SCORE_LENGTH = 10_000
_MAX_READING_LENGTH = 100_000
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeError)
_PUNCTUATION_TO_SPACES = bytes.maketrans(b"[],", b"   ")


# requests.jsonl


def read_table(file: Path) -> Table:
    """Reads a requests.jsonl into a table."""
    return read_tables([(file, 0.0)])


def read_tables(files: Sequence[tuple[Path, float]]) -> Table:
    """Reads several requests.jsonl files into one table. Each is paired with the time at which its clock started."""
    builder = ColumnBuilder()
    progress = _ReadProgress(total_bytes=sum(_file_size(file) for file, _ in files))
    for file, shift_s in files:
        builder.begin_file(shift_s)
        _read_records(builder, file, progress)
    return Table.from_builder(builder)


def _copy_default(field: msgspec.structs.FieldInfo) -> Any:
    if field.default_factory is msgspec.NODEFAULT:
        return field.default
    return msgspec.field(default_factory=field.default_factory)


# A record whose gaps are left as JSON text.
_RawGapsRecord = msgspec.defstruct(
    "_RawGapsRecord", [("gaps_us", msgspec.Raw, msgspec.Raw(b"[]"))], bases=(Record,), kw_only=True
)
# The same, with only the fields that every line has. Most runs have no others, and each field costs time on every line.
_BasicRecord = msgspec.defstruct(
    "_BasicRecord",
    [
        (field.name, field.type, _copy_default(field))
        for field in msgspec.structs.fields(_RawGapsRecord)
        if field.name == "gaps_us" or field.default is msgspec.NODEFAULT
    ],
    kw_only=True,
    gc=False,
    forbid_unknown_fields=True,
)
_BLOCK_DECODERS = (msgspec.json.Decoder(_BasicRecord), msgspec.json.Decoder(_RawGapsRecord))  # the faster one first
_decode_record = msgspec.json.Decoder(Record, strict=False).decode  # not strict, since pandas writes a count as 3.0


class _RecordBlock(NamedTuple):
    """Whole lines of a requests.jsonl, whose gaps are being parsed in the background."""

    number: int  # its position in the file
    text: bytes
    records: Sequence[Any]
    gaps_us: Future[Ints] | None  # all gaps, with -1 after each record's; None if the block is unusual


@dataclass
class _ReadProgress:
    """Counts the bytes read from all files together, from which the table's final size is estimated."""

    total_bytes: int
    read_bytes: int = 0

    def advance(self, size: int) -> float:
        """Counts more bytes and returns the share read so far. A file may grow while it is read."""
        self.read_bytes += size
        return self.read_bytes / max(self.read_bytes, self.total_bytes)


def _file_size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _read_records(builder: ColumnBuilder, file: Path, progress: _ReadProgress) -> None:
    pending = deque[_RecordBlock]()
    try:
        with ThreadPoolExecutor(1) as executor:
            for number, text in enumerate(_read_blocks(file)):
                pending.append(_decode_block(number, text, executor))
                if len(pending) > _BLOCKS_AHEAD:
                    _add_block(builder, pending.popleft(), file, progress)
            for block in pending:
                _add_block(builder, block, file, progress)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _read_blocks(file: Path) -> Iterator[bytes]:
    """Yields a file in blocks of whole lines."""
    with open_stored_bytes(file) as source:
        while block := source.read(_BLOCK_BYTES):
            yield block + source.readline(_MAX_RECORD_BYTES)


def _decode_block(number: int, text: bytes, executor: ThreadPoolExecutor) -> _RecordBlock:
    """Decodes a block's records, and starts to parse their gaps on the other thread.

    That thread gets a single call that releases the GIL. With more to do, it would mostly wait for the GIL.
    """
    records: list[Any] = []
    for decoder in _BLOCK_DECODERS:
        with contextlib.suppress(*_DECODE_ERRORS):
            records = decoder.decode_lines(text)
            break
    gap_lists = b" -1 ".join([*map(attrgetter("gaps_us"), records), b""])
    has_only_flat_integer_lists = gap_lists.translate(None, b"0123456789, ") == b"[]-" * len(records)
    if not records or not has_only_flat_integer_lists:
        return _RecordBlock(number, text, records=[], gaps_us=None)
    gaps_us = executor.submit(np.fromstring, gap_lists.translate(_PUNCTUATION_TO_SPACES), np.int64, sep=" ")
    return _RecordBlock(number, text, records, gaps_us)


def _add_block(builder: ColumnBuilder, block: _RecordBlock, file: Path, progress: _ReadProgress) -> None:
    share_done = progress.advance(len(block.text))
    if block.gaps_us is not None:
        numbers = block.gaps_us.result()
        if numbers.max() <= MAX_COUNT:
            is_gap = numbers >= 0
            counts = np.diff(np.flatnonzero(~is_gap), prepend=-1) - 1
            builder.add(block.records, BatchGaps.from_values(numbers[is_gap], counts), share_done)
            return
    records = list(_decode_line_by_line(block, file))
    if records:
        builder.add(records, BatchGaps.from_records(records), share_done)


def _decode_line_by_line(block: _RecordBlock, file: Path) -> Iterator[Record]:
    """Yields a block's records. A torn last line is skipped here, and the summary reports the missing record."""
    lines = block.text.split(b"\n")
    for position, line in enumerate(lines, 1):
        try:
            yield _decode_record(line)
        except _DECODE_ERRORS as error:
            is_last = position == len(lines)
            if not line.strip() or (is_last and _is_torn(line, error)):
                continue
            earlier_blocks = itertools.islice(_read_blocks(file), block.number)
            number = sum(text.count(b"\n") for text in earlier_blocks) + position
            raise InputError(
                f"{file}, line {number}, is not a request record in UTF-8 JSON: {error}; fix or remove that line"
            ) from None


def _is_torn(line: bytes, error: Exception) -> bool:
    """Returns whether a line is the start of one record, rather than a wrong record or several without line feeds."""
    if isinstance(error, msgspec.ValidationError) or len(line) >= _MAX_RECORD_BYTES:
        return False
    return line.startswith((b"{", b"\0")) and b"\r" not in line and b"}{" not in line


# scores.jsonl


class AnswerScore(msgspec.Struct, gc=False, omit_defaults=True):
    """The score of one answer to a golden set. It holds neither the prompt nor the answer."""

    index: Count  # that of the request's record
    case: Count  # the line of the golden set
    score: Share | None  # 0 for a failed request, and None for an answer that could not be scored
    missed: QualityCheck | None = None  # the check that the answer failed
    truncated: bool = False  # the answer stopped at the length limit


def write_scores(folder: Path, scores: Iterable[AnswerScore]) -> None:
    """Replaces a run's scores.jsonl."""
    write_atomically(folder / SCORES_FILE, msgspec.json.Encoder().encode_lines(scores))


def with_scores(table: Table, folder: Path) -> Table:
    """Returns the table with the columns `case`, `score`, `missed` and `truncated` added, if the run was scored."""
    scores = sorted(_read_scores(folder / SCORES_FILE), key=attrgetter("index"))
    if not scores:
        return table
    rows = [
        (score.index, score.case, score.score, CHECK_CODES[score.missed] if score.missed else None, score.truncated)
        for score in scores
    ]
    indexes, *score_values = np.array(rows, np.float64).T
    positions = np.minimum(np.searchsorted(indexes, table["index"]), len(indexes) - 1)
    is_scored = indexes[positions] == table["index"]
    score_columns = {
        name: np.where(is_scored, values[positions], np.nan)
        for name, values in zip(SCORE_COLUMNS, score_values, strict=True)
    }
    return replace(table, columns=table.columns | score_columns)


def _read_scores(file: Path) -> Iterator[AnswerScore]:
    decode = msgspec.json.Decoder(AnswerScore, strict=False).decode
    for number, line in _read_optional_lines(file, _MAX_SCORE_LENGTH):
        try:
            yield decode(line)
        except _DECODE_ERRORS as error:
            raise InputError(f"{file}, line {number}, is not a score: {error}; fix or remove it") from None


def _read_optional_lines(file: Path, max_length: int) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number, and nothing if the file does not exist."""
    try:
        with open_stored(file, errors="replace") as source:
            for number, line in enumerate(iter(lambda: source.readline(max_length), ""), 1):
                if line.strip():
                    yield number, line
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


# timeline.jsonl

_decode_readings = msgspec.json.Decoder(dict[str, Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)] | None]).decode


def append_readings(folder: Path, t_s: float, readings: Mapping[str, float]) -> None:
    """Appends the readings of one moment to a run's timeline. A full disk is ignored: it ends the run anyway."""
    line = msgspec.json.encode({"t_s": round(t_s, 4)} | {name: round(value, 6) for name, value in readings.items()})
    with contextlib.suppress(OSError), (folder / TIMELINE_FILE).open("ab") as file:
        file.write(line + b"\n")


class Timeline:
    """The metrics that were sampled from the server and the machines during a run, on the same clock as `start_s`.

    As in Prometheus, a name that ends in `_total` is a counter, and any other is a gauge.
    """

    def __init__(self, points: Mapping[str, list[tuple[float, float]]] | None = None) -> None:
        self._series = {name: np.array(sorted(pairs)).T for name, pairs in (points or {}).items()}

    @classmethod
    def read(cls, folder: Path) -> "Timeline":
        """Reads a run's timeline.jsonl. The timeline is empty if there is none."""
        file = folder / TIMELINE_FILE
        points = defaultdict[str, list[tuple[float, float]]](list)
        for number, line in _read_optional_lines(file, _MAX_READING_LENGTH):
            try:
                readings = {name: value for name, value in _decode_readings(line).items() if value is not None}
                t_s = readings.pop("t_s")
            except (*_DECODE_ERRORS, KeyError) as error:
                is_torn = not line.endswith("\n") and len(line) < _MAX_READING_LENGTH
                if is_torn:
                    continue
                raise InputError(f"{file}, line {number}, is not a reading: {error}; fix or remove that line") from None
            for name, value in readings.items():
                points[name].append((t_s, value))
        return cls(points)

    def gauge_values(self, name: str, start_s: float, end_s: float) -> Floats:
        """Returns the readings of a gauge within a period."""
        times, values = self._times_and_values(name)
        return np.asarray(values[(times >= start_s) & (times <= end_s)])

    def counter(self, name: str) -> tuple[Floats, Floats]:
        """Returns the times of a counter's readings, and its increase since the first. A fall counts as a reset."""
        times, values = self._times_and_values(name)
        steps = np.diff(values, prepend=values[:1])
        return times, np.cumsum(np.where(steps < 0, values, steps))

    def increase(self, name: str, start_s: float, end_s: float) -> float | None:
        """Returns a counter's increase over a period, or None unless its readings cover nearly all of the period."""
        times, increases = self.counter(name)
        slack_s = 0.02 * (end_s - start_s) + 0.05
        if len(times) < 2 or times[0] > start_s + slack_s or times[-1] < end_s - slack_s:
            return None
        at_start, at_end = np.interp([start_s, end_s], times, increases)
        return float(at_end - at_start)

    def widen_to_readings(self, name: str, start_s: float, end_s: float) -> tuple[float, float]:
        """Widens a period to the readings around it, for a counter that jumps and so cannot be interpolated."""
        times, _ = self._times_and_values(name)
        before = times[times <= start_s]
        after = times[times >= end_s]
        if len(before):
            start_s = float(before[-1])
        if len(after):
            end_s = float(after[0])
        return start_s, end_s

    def _times_and_values(self, name: str) -> tuple[Floats, Floats]:
        times, values = self._series.get(name, np.empty((2, 0)))
        return times, values


_ROUNDING_S = 1e-5  # covers the rounding of stored times
_MAX_DURATION_S = 1e9
# How the messages of Trilemma 1.0 begin when a tenant's limit rejected or ended a request.
_TENANT_LIMIT_MESSAGES = (
    "This key may use ",
    "This key may have ",
    "This key's budget has too little left",
    "This request may take ",
    "What is left of this key's budget",
)


def read_runs_as_one(path: Path, *, as_written: bool = False) -> tuple[Table, Manifest, Path]:
    """Reads any run, or a gateway's folder of runs, and returns its records, its manifest and its folder.

    With `as_written`, it reads as Trilemma 1.0 did, so that an evidence pack of that version still verifies: it finds
    no recording gaps, and gives no record a newer kind of failure.
    """
    runs = find_gateway_runs(path)
    if not runs:
        return _read_single_run(RunReader(path), as_written)

    runs = [run for run in runs if run.records_file.exists()] or runs  # the others are being deleted
    manifests = [run.manifest for run in runs]
    origin_unix = manifests[0].started_unix
    table = read_tables([(run.records_file, run.manifest.started_unix - origin_unix) for run in runs])
    end_s = 0.0
    if not as_written:
        _mark_tenant_limits(table)
        end_s = _add_recording_gaps(table, manifests)
    table.columns.pop(FILE_COLUMN, None)
    merged = _merge_manifests(manifests, table, end_s)
    if not as_written:
        merged.costs = merge_costs((manifest.started_unix, manifest.costs) for manifest in manifests)
    return table, merged, path


def find_gateway_runs(folder: Path) -> list[RunReader]:
    """Returns the runs directly inside a folder, oldest first, or none at all unless every one is a gateway's."""
    try:
        if (folder / MANIFEST_FILE).exists():
            return []
        manifest_files = list(folder.glob(f"*/{MANIFEST_FILE}"))
    except OSError:
        return []
    runs = []
    damage = None
    for manifest_file in manifest_files:
        try:
            run = RunReader(manifest_file.parent)
        except InputError as error:
            damage = error
            continue
        if not run.manifest.gateway:
            return []
        runs.append(run)
    if runs and damage:
        raise damage
    return sorted(runs, key=lambda run: run.manifest.started_unix)


def _read_single_run(run: RunReader, as_written: bool) -> tuple[Table, Manifest, Path]:
    table = read_table(run.records_file)
    if run.manifest.gateway and not as_written:
        _mark_tenant_limits(table)
        end_s = _add_recording_gaps(table, [run.manifest])
        if run.manifest.ending is not RunEnding.COMPLETE:
            run.manifest.stopped_s = end_s
    return table, run.manifest, run.path


def _merge_manifests(manifests: Sequence[Manifest], table: Table, end_s: float) -> Manifest:
    """Returns one manifest for all the runs, with the targets and fixed costs of the newest.

    The time between two complete runs counts as time without requests.
    """
    first = manifests[0]
    last = manifests[-1]
    duration_s = max(end_s, float(table["start_s"].max(initial=0)))
    for manifest in manifests:
        if manifest.ending is RunEnding.COMPLETE:
            end_unix = manifest.started_unix + (manifest.window.duration_s or 0)
            duration_s = max(duration_s, end_unix - first.started_unix)
    if duration_s > _MAX_DURATION_S:
        raise InputError("the times of these runs lie over 30 years apart; one of them is damaged")

    gateways = [manifest.gateway for manifest in manifests if manifest.gateway]
    segments = {segment.name: segment for manifest in manifests for segment in manifest.segments}
    ending_run = next((manifest for manifest in manifests if manifest.ending is not RunEnding.COMPLETE), last)
    return msgspec.structs.replace(
        last,
        source="simulated" if any(manifest.source == "simulated" for manifest in manifests) else "measured",
        started_unix=first.started_unix,
        window=Window(duration_s=duration_s),
        segments=list(segments.values()),
        gateway=GatewayInfo(
            routes={name: route for gateway in gateways for name, route in gateway.routes.items()},
            tenants=sorted({name for gateway in gateways for name in gateway.tenants}),
            models=sorted({name for gateway in gateways for name in gateway.models}),
        ),
        notices=[notice for manifest in manifests for notice in manifest.notices],
        ending=ending_run.ending,
        ending_detail=ending_run.ending_detail,
        stopped_s=duration_s,
        records=sum(manifest.records or 0 for manifest in manifests),
    )


def _mark_tenant_limits(table: Table) -> None:
    """Turns `quota` into `tenant_limit` in records of Trilemma 1.0, where only the message tells the two apart."""
    over_quota = table.ended_with(Failure.QUOTA)
    if not over_quota.any():
        return
    message_codes = [
        code for code, text in enumerate(table.error_texts) if text and text.startswith(_TENANT_LIMIT_MESSAGES)
    ]
    no_route_codes = [code for code, route in enumerate(table.routes) if route is None]
    is_limited = over_quota & np.isin(table["error_message"], message_codes) & np.isin(table["route"], no_route_codes)
    table.columns["error"] = np.where(is_limited, ERROR_CODES[Failure.TENANT_LIMIT], table["error"])
    for (segment, error), counts in list(table.error_counts.items()):
        if error is not Failure.QUOTA:
            continue
        for text in list(counts):
            if text.startswith(_TENANT_LIMIT_MESSAGES):
                table.error_counts.setdefault((segment, Failure.TENANT_LIMIT), Counter())[text] += counts.pop(text)


# Recording gaps.


class _RotatedRun(NamedTuple):
    """One of a gateway's runs, with all its times on the clock of the first run."""

    manifest: Manifest
    origin_s: float  # when this run started
    indexes: Floats  # of its records
    starts_s: Floats  # NaN for an assistant's model call, since that is not a client's request
    ends_s: Floats

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The last checkpoint that the gateway saved."""
        return self.manifest.gateway.checkpoint if self.manifest.gateway else None

    @property
    def last_end_s(self) -> float:
        """The end of its last recorded request."""
        return float(self.ends_s.max(initial=self.origin_s))

    @property
    def last_seen_s(self) -> float:
        """The last moment at which the gateway is known to have been running."""
        checkpoint_s = self.checkpoint.at_s if self.checkpoint else 0.0
        return max(self.last_end_s, self.origin_s + checkpoint_s)

    @property
    def end_s(self) -> float:
        """The end of the period in which its requests arrived."""
        duration_s = self.manifest.window.duration_s
        if duration_s is None:
            return self.last_seen_s
        if self.manifest.ending is RunEnding.UNFINISHED:
            return min(self.origin_s + duration_s, self.last_seen_s)
        return self.origin_s + duration_s


def merge_recording_gaps(gaps: Iterable[RecordingGap]) -> list[RecordingGap]:
    """Merges the gaps that touch, given in order of time. A merged gap counts the records known to be missing."""
    merged: list[RecordingGap] = []
    for gap in gaps:
        if not merged or gap.from_s > merged[-1].to_s + _ROUNDING_S:
            merged.append(gap)
            continue
        earlier = merged[-1]
        missing = (earlier.missing or 0) + (gap.missing or 0)
        cause = gap.cause if earlier.cause is RecordingGapCause.UNFINISHED else earlier.cause
        merged[-1] = RecordingGap(earlier.from_s, max(earlier.to_s, gap.to_s), cause, missing or None)
    return merged


def _add_recording_gaps(table: Table, manifests: Sequence[Manifest]) -> float:
    """Sets the table's recording gaps, and returns the time at which the last run ends."""
    files = table.columns.get(FILE_COLUMN, np.zeros(len(table)))
    order = np.argsort(files, kind="stable")
    rows_by_file = np.split(order, np.searchsorted(files[order], np.arange(1, len(manifests))))
    durations_s = table["e2e_ms"] / 1000
    ends_s = table["start_s"] + durations_s
    starts_s = np.where(table.in_phase(Phase.INNER), np.nan, table["start_s"])
    runs = []
    for manifest, rows in zip(manifests, rows_by_file, strict=True):
        origin_s = manifest.started_unix - manifests[0].started_unix
        runs.append(_RotatedRun(manifest, origin_s, table["index"][rows], starts_s[rows], ends_s[rows]))
    table.recording_gaps = _find_recording_gaps(runs, max_e2e_s=float(durations_s.max(initial=0.0)))
    return max(run.end_s for run in runs)


def _find_recording_gaps(runs: Sequence[_RotatedRun], max_e2e_s: float) -> list[RecordingGap]:
    """Lists the gaps of runs that are in order of time.

    Where a run does not show when a missing request arrived, the request is assumed to have taken up to `max_e2e_s`.
    """
    gaps: list[RecordingGap] = []
    for position, run in enumerate(runs):
        gaps += _gaps_from_lost_records(run, max_e2e_s)
        if run.manifest.ending is RunEnding.UNFINISHED:
            last_seen_s = run.last_seen_s
            restarts_s = (later.origin_s for later in runs[position + 1 :] if later.origin_s >= last_seen_s)
            until_s = next(restarts_s, run.end_s + _ROUNDING_S)
            gaps += _gaps_at_unfinished_end(run, until_s, max_e2e_s)
    return sorted(gaps, key=lambda gap: gap.from_s)


def _gaps_at_unfinished_end(run: _RotatedRun, until_s: float, max_e2e_s: float) -> Iterator[RecordingGap]:
    """Yields the gaps from the oldest request that may still have been open at a run's end, up to `until_s`."""
    cause = RecordingGapCause.UNFINISHED
    checkpoint = run.checkpoint
    if checkpoint is None:
        from_s = max(run.origin_s, run.last_end_s - max_e2e_s - _ROUNDING_S)
        yield RecordingGap(min(from_s, until_s), until_s, cause, missing=None)
        return
    checkpoint_s = min(run.origin_s + checkpoint.at_s, until_s)
    ended_since = int(((run.indexes >= checkpoint.records) & (run.starts_s < checkpoint_s)).sum())
    still_open = checkpoint.open_requests - ended_since
    if still_open > 0:
        from_s = run.origin_s + max(0.0, checkpoint.oldest_open_s - _ROUNDING_S)
        yield RecordingGap(min(from_s, checkpoint_s), checkpoint_s, cause, missing=still_open)
    yield RecordingGap(checkpoint_s, until_s, cause, missing=None)


def _gaps_from_lost_records(run: _RotatedRun, max_e2e_s: float) -> Iterator[RecordingGap]:
    """Yields a gap for each hole in the indexes. A gateway numbers records as they end, so a hole dates the loss."""
    ending = run.manifest.ending
    expected_count = max(run.manifest.records or 0, run.checkpoint.records if run.checkpoint else 0)
    if ending is RunEnding.COMPLETE and expected_count <= len(run.indexes):
        return

    def gap_for_ends(after_s: float, before_s: float, cause: RecordingGapCause, missing: int | None) -> RecordingGap:
        """Returns the gap in which requests that ended between these two times may have arrived."""
        to_s = min(before_s, run.end_s) + _ROUNDING_S
        from_s = max(run.origin_s, min(after_s - max_e2e_s, to_s) - _ROUNDING_S)
        return RecordingGap(from_s, to_s, cause, missing)

    write_failed = ending is RunEnding.WRITE_FAILED
    cause = RecordingGapCause.WRITE_FAILED if write_failed else RecordingGapCause.RECORDS_MISSING
    order = np.argsort(run.indexes, kind="stable")
    skipped = np.diff(run.indexes[order], prepend=-1) - 1
    ends_s = np.maximum.accumulate(np.concatenate([[run.origin_s], run.ends_s[order]]))
    holes = np.flatnonzero(skipped > 0)
    for hole in holes:
        yield gap_for_ends(float(ends_s[hole]), float(ends_s[hole + 1]), cause, int(skipped[hole]))

    missing_at_end = expected_count - len(run.indexes) - int(skipped[holes].sum())
    if missing_at_end > 0:
        if ending is RunEnding.UNFINISHED:  # they may still be on their way to the disk
            cause = RecordingGapCause.UNFINISHED
        yield gap_for_ends(run.last_end_s, run.end_s, cause, missing_at_end)
    elif write_failed and run.checkpoint is None:  # nothing shows how many records the gateway created
        yield gap_for_ends(run.last_end_s, run.end_s, cause, None)
