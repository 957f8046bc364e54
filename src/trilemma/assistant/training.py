"""What the commands `calibrate` and `router` read and return, and the steps that they share around their fits.

`calibrate` reads labeled pairs of questions. `router` reads how a small and a large model fared on the same prompts,
from a table or from two runs of a golden set. Reports import the results, so this module needs no optional package.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec
import numpy as np

from trilemma.analysis.measures import golden_rows
from trilemma.analysis.statistics import Interval
from trilemma.analysis.summary import build_view
from trilemma.analysis.targets import Target
from trilemma.assistant.settings import CalibrateSettings, RouterSettings
from trilemma.errors import InputError, suggestion
from trilemma.files.columns import ColumnParser, Floats, number_parsers
from trilemma.files.tables import DelimitedTable, TableFile, normalize_name
from trilemma.files.text import FileLimits, TextFile, read_json_values
from trilemma.protocols.request import message_text
from trilemma.records.manifest import Notice
from trilemma.records.reading import Timeline, read_table, with_scores
from trilemma.records.storage import RECORDS_FILE, RunReader
from trilemma.units import counted
from trilemma.workload.prompt_files import PromptSet, read_prompts
from trilemma.workload.requests import estimate_tokens

if TYPE_CHECKING:
    from trilemma.assistant.models import Embedder, Vector

ProgressCallback = Callable[[str, int, int], None]  # the task, how much of it is done, and its total

_EMBEDDING_BATCH = 200
_MAX_EMBEDDING_THREADS = 8


def embed_all(texts: Iterable[str], embedder: "Embedder", progress: ProgressCallback) -> dict[str, "Vector"]:
    """Embeds each distinct text. It works a batch at a time, so that an interrupt has little to wait for."""
    distinct = list(dict.fromkeys(texts))
    vectors: dict[str, Vector] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_EMBEDDING_THREADS)) as pool:
        for start in range(0, len(distinct), _EMBEDDING_BATCH):
            batch = distinct[start : start + _EMBEDDING_BATCH]
            vectors.update(zip(batch, pool.map(embedder.embed, batch), strict=True))
            progress("Embedding", len(vectors), len(distinct))
    return vectors


def check_replaceable(path: Path, read: Callable[[Path], object], noun: str) -> None:
    """Raises InputError unless `--out` is writable, and is new or of the same kind, which can be fitted again."""
    try:
        if path.exists():
            read(path)
    except InputError:
        raise InputError(f"--out: {path} exists and is not a {noun}, so it is left as it is; name another") from None
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}") from None
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"--out: cannot write {path}, since {path.parent} is not a folder that can be written in")


# The commands' results, whose fields are the keys of their JSON

RouterFinding = Literal["beats_length", "beats_chance", "no_skill", "unclear_gap", "no_gap", "too_few"]


class IntervalEstimate(msgspec.Struct):
    """A figure from held-out data, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_interval(cls, interval: Interval) -> "IntervalEstimate":
        """Converts an interval, whose numbers may be numpy's."""
        return cls(*map(float, interval))


class CacheHits(msgspec.Struct):
    """How one matching rule of the semantic cache did on the held-out pairs."""

    hits: int
    false_hits: int
    precision: IntervalEstimate | None  # the share of the hits that are duplicates; null without hits
    recall: IntervalEstimate  # the share of the duplicates that are hits


class CalibrationResult(msgspec.Struct, kw_only=True):
    """What `calibrate` found. `reachable` is the lowest false-hit rate that these pairs show with confidence."""

    verdict: Literal["pass", "fail", "undecided"]  # the rate holds, cannot be reached, or needs more pairs
    exit_code: int
    sentence: str  # the result in words
    calibration_file: str | None  # null unless it passed
    embedder: str
    false_hits: float  # the rate of false hits that was asked for
    reachable: float | None
    pairs: int
    duplicates: int  # the pairs that are labelled as meaning the same
    duplicates_past_guards: int  # the duplicates that no guard keeps from matching
    # By rule: `default`, which needs no calibration; `cosine`, a threshold on the cosine alone; and after a pass
    # `calibrated`, and `loose` for overload.
    held_out: dict[str, CacheHits]
    precision_by_duplicate_share: dict[str, float]  # estimates for other traffic, with keys such as `10%`
    warnings: list[Notice]


class RouterCurvePoint(msgspec.Struct):
    """The quality and the cost of a request under each routing strategy, at one share for the large model."""

    large_share: float
    quality: dict[str, float]  # the mean score by strategy: `router`, `length` and `random`
    cost_usd: dict[str, float] | None  # by the same strategies; null if the costs are unknown


class RouterThreshold(msgspec.Struct):
    """The chosen operating point. `sent_to_large` is the share of held-out rows that really crossed the threshold."""

    large_share: float  # the share for the large model that the threshold was set for
    sent_to_large: float
    quality: IntervalEstimate  # the mean score at that threshold
    cost_usd: float | None  # the mean cost of a request


class RouterResult(msgspec.Struct, kw_only=True):
    """What `router` found."""

    # How the router compares with chance and with routing by length; with `no_gap` (the large model is no better) or
    # `too_few` (under 50 prompts), no file is written.
    finding: RouterFinding
    exit_code: int = 0
    sentence: str  # the result in words
    router_file: str | None = None
    source: str  # the file of results
    embedder: str
    rows: int
    held_out_by: str | None  # the column whose groups were held out together
    quality: dict[str, float]  # the mean score of the `small` and of the `large` model
    scores_are_shares: bool  # no score is above 1
    # The average performance gap recovered, where chance gives 0.5: by the `router`, by `length`, and their difference
    # `over_length`. It is null if the gap between the models is within noise.
    apgr: dict[str, IntervalEstimate] | None = None
    chosen: RouterThreshold | None = None
    curve: list[RouterCurvePoint] = []
    warnings: list[Notice] = []


# Labeled pairs of questions

_QUESTION_STEMS = ("question", "sentence", "text", "query", "prompt", "q")
_FIRST_COLUMNS = ["a", *(stem + ending for stem in _QUESTION_STEMS for ending in "1a"), "first", "left"]
_SECOND_COLUMNS = ["b", *(stem + ending for stem in _QUESTION_STEMS for ending in "2b"), "second", "right"]
_LABEL_COLUMNS = ["label", "is_duplicate", "duplicate", "is_paraphrase", "paraphrase", "same", "is_same", "match"]


class LabeledPair(NamedTuple):
    """Two questions, and whether they mean the same."""

    a: str
    b: str
    is_duplicate: bool


def read_pairs(settings: CalibrateSettings) -> tuple[list[LabeledPair], list[str]]:
    """Returns the file's distinct pairs, and notes on the rows that were left out."""
    columns = {
        "a": _ColumnSpec(_FIRST_COLUMNS, "--a-column", settings.a_column),
        "b": _ColumnSpec(_SECOND_COLUMNS, "--b-column", settings.b_column),
        "label": _ColumnSpec(_LABEL_COLUMNS, "--label-column", settings.label_column),
    }
    table = _LabeledTable(settings.pairs, columns)
    pairs: dict[tuple[frozenset[str], bool], LabeledPair] = {}
    blank_rows = []
    repeated_rows = []
    for row, (a, b, label) in enumerate(zip(table.texts("a"), table.texts("b"), table.booleans("label"), strict=True)):
        if not (a and b) or label is None:
            blank_rows.append(row)
            continue
        key = (frozenset((a, b)), label)
        if key in pairs:
            repeated_rows.append(row)  # it would count as more evidence than it is
        else:
            pairs[key] = LabeledPair(a, b, label)
    table.note_left_out(blank_rows, "without a question or a label")
    table.note_left_out(repeated_rows, "whose pair came before")
    for label, kind in ((True, "mean the same (label 1)"), (False, "differ in meaning (label 0)")):
        if not any(pair.is_duplicate == label for pair in pairs.values()):
            raise table.file.error(None, f"no pair has two questions that {kind}; a calibration needs both kinds")
    return list(pairs.values()), table.file.notes


# Two models' results

_MODEL_ALIASES = {"small": ("small", "weak", "cheap"), "large": ("large", "strong", "big", "expensive")}
_SCORE_SUFFIXES = ("", "_score", "_correct", "_ok", "_model", "_model_score", "_model_correct")
_COST_COLUMN_FORMS = {"cost": ("{}_cost", "{}_cost_usd", "cost_{}"), "tokens": ("{}_tokens", "tokens_{}")}
_PROMPT_COLUMNS = ("prompt", "question", "query", "input", "text", "instruction")


class ModelResults(NamedTuple):
    """How a small and a large model fared on the same prompts."""

    prompts: list[str]
    scores: Floats  # the small model's row, and then the large one's
    costs: Floats | None  # in dollars, in the same shape
    groups: list[str]  # the prompts of one group are held out together
    notes: list[str]


def read_model_results(settings: RouterSettings) -> ModelResults:
    """Reads the results from two runs if the settings name them, and otherwise from the table."""
    if settings.small_run and settings.large_run:
        return _read_results_from_runs(settings, (settings.small_run, settings.large_run))
    return _read_results_from_table(settings)


def _read_results_from_table(settings: RouterSettings) -> ModelResults:
    table = _LabeledTable(settings.results, _result_columns(settings))
    prompts = table.texts("prompt")
    scores = np.array([table.numbers(model, settings.decimal) for model in _MODEL_ALIASES])
    if (scores[0] > 1).any() != (scores[1] > 1).any():
        raise table.file.error(None, "one model's scores run from 0 to 1, and the other's go higher; use one scale")
    costs = _flat_costs(settings, len(prompts))
    if costs is None:
        costs = _read_costs(table, settings)

    is_contaminated = np.zeros(len(prompts), bool)
    if "contaminated" in table:
        is_contaminated = np.array(table.booleans("contaminated"), bool)
    is_blank = ~is_contaminated & (np.isnan(scores).any(0) | [not prompt for prompt in prompts])
    table.note_left_out(np.flatnonzero(is_contaminated).tolist(), "marked as contaminated")
    table.note_left_out(np.flatnonzero(is_blank).tolist(), "without a prompt or a score")
    kept = np.flatnonzero(~is_contaminated & ~is_blank)
    if not len(kept):
        raise table.file.error(None, "no row is left that has a prompt and both scores")
    if costs is not None:
        costs = costs[:, kept]
        unpriced = kept[np.isnan(costs).any(0)]
        if len(unpriced):
            fix = "fill it in, or give --small-cost and --large-cost"
            raise table.file.error(table.lines[unpriced[0]], f"a cost or a count of tokens is missing; {fix}")
    groups = table.texts("group") if "group" in table else prompts
    return ModelResults(
        prompts=[prompts[row] for row in kept],
        scores=scores[:, kept],
        costs=costs,
        groups=[groups[row] for row in kept],
        notes=table.file.notes,
    )


def _result_columns(settings: RouterSettings) -> dict[str, "_ColumnSpec"]:
    columns = {
        "prompt": _ColumnSpec(_PROMPT_COLUMNS, "--prompt-column", settings.prompt_column),
        "group": _ColumnSpec((), "--group-column", settings.group_column, is_required=False),
        "contaminated": _ColumnSpec(["contaminated"], is_required=False),
    }
    score_columns = {"small": settings.small_column, "large": settings.large_column}
    for model, aliases in _MODEL_ALIASES.items():
        names = [alias + suffix for suffix in _SCORE_SUFFIXES for alias in aliases]
        names += [f"score_{alias}" for alias in aliases]
        columns[model] = _ColumnSpec(names, f"--{model}-column", score_columns[model])
        for quantity, forms in _COST_COLUMN_FORMS.items():
            names = [form.format(alias) for form in forms for alias in aliases]
            columns[f"{model}_{quantity}"] = _ColumnSpec(names, is_required=False)
    return columns


def _flat_costs(settings: RouterSettings, count: int) -> Floats | None:
    """Returns `--small-cost` and `--large-cost` for each of `count` requests, if they are set."""
    if settings.small_cost is None:
        return None
    return np.repeat(np.array([[settings.small_cost], [settings.large_cost]]), count, 1)


def _read_costs(table: "_LabeledTable", settings: RouterSettings) -> Floats | None:
    """Reads each request's cost, or its tokens if the settings give prices. A table may have no costs at all."""
    has_prices = settings.small_price is not None
    roles = ["small_tokens", "large_tokens"] if has_prices else ["small_cost", "large_cost"]
    missing = [role for role in roles if role not in table]
    if missing == roles and not has_prices:
        return None
    if missing:
        raise InputError(f"{table.file.path} has no column {missing[0]}; add it, or give --small-cost and --large-cost")
    amounts: Floats = np.array([table.numbers(role, settings.decimal) for role in roles])
    if has_prices:
        amounts = amounts * np.array([[settings.small_price], [settings.large_price]]) / 1e6
    return amounts


def _read_results_from_runs(settings: RouterSettings, runs: tuple[Path, Path]) -> ModelResults:
    """A run stores no prompts, so they come from the golden set. A router sees only the user's last message."""
    golden = settings.results
    cases = read_prompts(golden, estimate_tokens, settings.prompt_column, golden=True)
    scores, costs = np.array([_read_run(run, cases) for run in runs]).transpose(1, 0, 2)
    questions = [
        [message_text(message) for message in case.messages_and_fields()[0] if message.get("role") == "user"]
        for case in cases.prompts
    ]
    kept = np.flatnonzero(~np.isnan(scores).any(0) & [bool(texts) for texts in questions])
    if not len(kept):
        raise InputError(f"no case of {golden} has a scored answer in both runs; see `trilemma report` of each")
    if left_out := len(questions) - len(kept):
        cases.notes.append(f"{golden}: left out {counted(left_out, 'case')} without a scored answer in both runs.")
    prompts = [questions[row][-1] for row in kept]
    groups = _read_case_groups(cases, settings.group_column, kept.tolist()) if settings.group_column else prompts
    request_costs = _flat_costs(settings, len(kept))
    if request_costs is None and not np.isnan(costs[:, kept]).any():
        request_costs = costs[:, kept]
    return ModelResults(prompts, scores[:, kept], request_costs, groups, cases.notes)


def _read_run(run: Path, cases: PromptSet) -> tuple[Floats, Floats]:
    """Returns each case's mean score and cost, or NaN. A failed request says nothing about how hard its case is."""
    reader = RunReader(run)
    manifest = reader.manifest
    if manifest.segments or not manifest.settings.golden_cases:
        raise InputError(f"{run} is not a run of one golden set; make it with `trilemma bench --golden {cases.source}`")
    if manifest.settings.prompts_digest != cases.digest:
        raise InputError(f"{run} asked other prompts than {cases.source} holds now; name the file that it ran with")
    records = with_scores(read_table(reader.path / RECORDS_FILE), reader.path)
    targets = [Target.parse(text) for text in manifest.targets]
    sample = build_view(records, manifest, targets, Timeline.read(reader.path)).calls
    rows = golden_rows(sample)
    if not rows.any():
        raise InputError(f"{run} has no scores; run `trilemma bench --golden {cases.source}` again, to its end")
    rows &= sample.ok & ~np.isnan(sample.table["score"])
    positions = {cases.case_of(position): position for position in range(len(cases.prompts))}
    row_cases = np.array([positions.get(int(case), -1) for case in sample.table["case"][rows]], np.int64)
    if (row_cases < 0).any():
        raise InputError(f"the lines of {cases.source} have moved since {run}; name the file as it was then")
    counts = np.bincount(row_cases, minlength=len(positions))

    def mean_by_case(values: Floats) -> Floats:
        return np.bincount(row_cases, values[rows], len(positions)) / np.where(counts, counts, np.nan)

    return mean_by_case(sample.table["score"]), mean_by_case(sample.per_request("cost"))


def _read_case_groups(cases: PromptSet, column: str, kept: list[int]) -> list[str]:
    rows = [{normalize_name(str(name)): value for name, value in cases.rows[position].items()} for position in kept]
    if not any(normalize_name(column) in row for row in rows):
        raise InputError(f"--group-column: {cases.source} has no column {column[:60]}")
    return [str(row.get(normalize_name(column), "")) for row in rows]


# A few columns of a table or of JSON Lines, found by any of their usual names

_LIMITS = FileLimits(file_bytes=500 * 10**6, row_bytes=2 * 10**6, rows=100_000)
_MAX_NUMBER = 1e9
_BLANKS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_BIT = re.compile(r"([01])(?:[.,]0*)?(?:[eE][-+]?0+)?")
_TRUE_WORDS = ("true", "t", "yes", "y", "correct", "right", "pass", "duplicate", "same", "paraphrase")
_FALSE_WORDS = ("false", "f", "no", "n", "incorrect", "wrong", "fail", "notduplicate", "different")
_BITS_BY_WORD = dict.fromkeys(_TRUE_WORDS, "1") | dict.fromkeys(_FALSE_WORDS, "0")


class _ColumnSpec(NamedTuple):
    """How to find one column: by its usual names, or by the name that the user gave with `flag`."""

    usual_names: Sequence[str]
    flag: str = ""
    user_name: str | None = None
    is_required: bool = True

    @property
    def keys(self) -> list[str]:
        """The normalized names to look for, in order."""
        return [normalize_name(name) for name in ([self.user_name] if self.user_name else self.usual_names)]


class _LabeledTable:
    """The wanted columns of a file, each under its role. `lines` has the line number of each row."""

    def __init__(self, path: Path, columns: Mapping[str, _ColumnSpec]) -> None:
        self.file = TableFile(path, _LIMITS)
        self._separator = ","
        self._wanted_keys = {key for column in columns.values() for key in column.keys}
        self._names_by_key: dict[str, str] = {}  # of all columns in the file
        is_json = self.file.kind not in ("csv", "tsv") and self.file.first_chunk()[:1] in "{["
        rows = list(self._read_json_rows() if is_json else self._read_delimited_rows())
        if not rows:
            raise self.file.error(None, "it has no rows")
        self.lines = [line for line, _ in rows]
        self._rows = [row for _, row in rows]
        self._keys_by_role = {}
        for role, column in columns.items():
            if key := self._find_column(column):
                self._keys_by_role[role] = key
        if len(set(self._keys_by_role.values())) < len(self._keys_by_role):
            raise self.file.error(None, "one column is named for two purposes; name another for one of them")

    def __contains__(self, role: str) -> bool:
        return role in self._keys_by_role

    def texts(self, role: str) -> list[str]:
        """Returns a column's cells as stripped text."""
        cells = [row.get(self._keys_by_role[role]) for row in self._rows]
        for line, cell in zip(self.lines, cells, strict=True):
            if isinstance(cell, dict | list):
                raise self.file.error(line, f"{self._name(role)} is a list or an object; expected one plain value")
        return ["" if cell is None else str(cell).strip() for cell in cells]

    def numbers(self, role: str, decimal: str | None = None) -> Floats:
        """Returns a column of numbers from 0 up. True is 1, false is 0, and a blank is NaN."""
        cells = [_BITS_BY_WORD.get(normalize_name(cell), cell.removeprefix("$")) for cell in self.texts(role)]
        filled = [row for row, cell in enumerate(cells) if cell.lower() not in _BLANKS]
        values = np.full(len(cells), np.nan)
        if filled:
            readings = number_parsers(counts=False, decimal=decimal, separator=self._separator)
            column = ColumnParser(self.file, self._name(role), readings, "--decimal")
            column.add([cells[row] for row in filled], [self.lines[row] for row in filled])
            values[filled] = column.values()
        invalid = np.flatnonzero((values < 0) | (values > _MAX_NUMBER))
        if len(invalid):
            cause = f"{self._name(role)} is {cells[invalid[0]][:60]!r}; expected a number from 0 to a billion"
            raise self.file.error(self.lines[invalid[0]], cause)
        return values

    def booleans(self, role: str) -> list[bool | None]:
        """Returns a column of true and false, with None for a blank."""
        values: list[bool | None] = []
        for line, text in zip(self.lines, self.texts(role), strict=True):
            cell = _BITS_BY_WORD.get(normalize_name(text), text)
            if bit := _BIT.fullmatch(cell):
                values.append(bit[1] == "1")
            elif cell.lower() in _BLANKS:
                values.append(None)
            else:
                raise self.file.error(line, f"{self._name(role)} is {cell[:60]!r}; expected 1 or 0, or true or false")
        return values

    def note_left_out(self, rows: Sequence[int], reason: str) -> None:
        """Adds a note for the user on these rows, if there are any."""
        if not rows:
            return
        place = f"on line {self.lines[rows[0]]}"
        if len(rows) > 1:
            place = f"the first is {place}"
        self.file.notes.append(f"{self.file.path}: left out {counted(len(rows), 'row')} {reason} ({place}).")

    def _name(self, role: str) -> str:
        return self._names_by_key[self._keys_by_role[role]][:60]

    def _find_column(self, column: _ColumnSpec) -> str | None:
        key = next((key for key in column.keys if key in self._names_by_key), None)
        if key or not (column.is_required or column.user_name):
            return key
        if column.user_name:
            hint = suggestion(column.user_name, self._names_by_key.values())[:300]
            raise self.file.error(None, f"{column.flag}: it has no column {column.user_name[:60]}; {hint}")
        present = ", ".join(self._names_by_key.values())[:200]
        usual = " or ".join(column.usual_names[:2])
        raise self.file.error(None, f"of {present}, no column is called {usual}; name the right one with {column.flag}")

    def _read_json_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, row in _read_json_values_or_wrapped_list(self.file):
            if not isinstance(row, dict):
                raise self.file.error(line, "expected an object with a key for each column")
            self._names_by_key.update((normalize_name(name), name) for name in row)
            yield (
                line,
                {normalize_name(name): cell for name, cell in row.items() if normalize_name(name) in self._wanted_keys},
            )

    def _read_delimited_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        table = DelimitedTable(self.file, lambda name: normalize_name(name) in self._wanted_keys)
        keys = [normalize_name(name) for name in table.names]
        self._separator = table.separator
        self._names_by_key = dict(zip(keys, table.names, strict=True))
        for key in keys:
            if key in self._wanted_keys and keys.count(key) > 1:
                raise self.file.error(table.header_line, f"two columns are called {key}; remove one")
        for batch in table.batches():
            for line, cells in batch.rows():
                yield line, {key: cell for key, cell in zip(keys, cells, strict=True) if key in self._wanted_keys}


def _read_json_values_or_wrapped_list(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Yields a file's rows with their lines. The file may be one object that holds the list of rows."""
    values = read_json_values(file)
    first_two = list(itertools.islice(values, 2))
    if len(first_two) == 1 and isinstance(first_two[0][1], dict):
        line, wrapper = first_two[0]
        lists = [value for value in wrapper.values() if isinstance(value, list)]
        if len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):
            file.check_rows(len(lists[0]))
            return ((line, row) for row in lists[0])
    return itertools.chain(first_two, values)
