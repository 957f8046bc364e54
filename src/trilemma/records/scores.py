"""scores.jsonl: how each answer to a golden set fared. It holds neither prompts nor answers."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from trilemma.errors import InputError
from trilemma.records.documents import write_whole
from trilemma.records.record import Check, Count
from trilemma.records.table import Table

SCORES = "scores.jsonl"


class Score(msgspec.Struct, gc=False, omit_defaults=True):
    """`case` is a line of the golden set. A failed request scores 0, and an answer that could not be scored None."""

    index: Count
    case: Count
    score: Annotated[float, msgspec.Meta(ge=0, le=1)] | None
    missed: Check | None = None
    truncated: bool = False


def write_scores(folder: Path, scores: Iterable[Score]) -> None:
    write_whole(folder / SCORES, msgspec.json.Encoder().encode_lines(scores))


def with_scores(table: Table, folder: Path) -> Table:
    """Adds the columns case, score, missed (a position in Check) and truncated, if the run was scored."""
    if not (scores := _read(folder / SCORES)):
        return table
    codes = {check: code for code, check in enumerate(Check)}
    rows = [(s.index, s.case, s.score, codes[s.missed] if s.missed else None, s.truncated) for s in scores]
    indexes, *columns = np.array(sorted(rows, key=lambda row: row[0]), np.float64).T
    places = np.minimum(np.searchsorted(indexes, table["index"]), len(indexes) - 1)
    scored, names = indexes[places] == table["index"], ("case", "score", "missed", "truncated")
    added = {name: np.where(scored, values[places], np.nan) for name, values in zip(names, columns, strict=True)}
    return replace(table, columns=table.columns | added)


def _read(file: Path) -> list[Score]:
    decode, scores = msgspec.json.Decoder(Score, strict=False).decode, []
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(iter(lambda: lines.readline(10_000), ""), 1):
                try:
                    scores += [decode(line)] if line.strip() else []
                except (msgspec.DecodeError, RecursionError) as error:
                    raise InputError(f"{file}, line {number}, is not a score: {error}; mend or remove it") from None
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    return scores
