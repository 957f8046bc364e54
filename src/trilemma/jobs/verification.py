"""Checks an evidence pack by recomputing it."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from trilemma.errors import InputError, TrilemmaError
from trilemma.jobs.evidence import EVIDENCE, FORMAT, FORMAT_VERSION, EvidenceFile, computed_from
from trilemma.records.documents import folder_with, read_document
from trilemma.records.manifest import Notice
from trilemma.records.packs import SUMS, broken_sums, digest_of, files_in
from trilemma.version import __version__

_PROBLEMS_SHOWN = 10
# Keys that another version may fill otherwise from the same records.
_WORDING = ("warnings", "note", "next_step", "cause", "assumed", "disclosure", "prices")
_JUDGEMENTS = ("verdict", "exit_code", "low", "high", "more_requests", "more_seconds", "close", "saturated")
_ESTIMATES_OF_A_SWEEP = (
    *("saturation", "saturation_rps", "batch_saturation", "max_rate", "totals", "binding_target", "out_of_reach"),
    *("throughput_rps", "throughput_low", "throughput_high", "output_tokens_per_s", "input_tokens_per_s"),
    *("missed_alone", "generator_saturated"),
)
_BY_ANOTHER_RULE = (*_WORDING, *_JUDGEMENTS, *_ESTIMATES_OF_A_SWEEP)


class Verification(msgspec.Struct, kw_only=True):
    """`digest` is that of the checksums' file, and so of the whole pack."""

    verified: bool
    exit_code: int
    pack: str
    digest: str | None
    files: int
    verdicts: list[str]  # as recomputed
    problems: list[str]
    missing: list[str]
    warnings: list[Notice]


def verify_pack(path: Path, digest: str | None = None) -> Verification:
    if not (pack := folder_with(path, EVIDENCE)):
        raise InputError(
            f"{path} is not an evidence pack: it has no {EVIDENCE}; `trilemma report --evidence` writes one"
        )
    problems, warnings, worded = list(broken_sums(pack)), [], False
    missing, verdicts = list[str](), list[str]()
    found = digest_of(pack / SUMS) if (pack / SUMS).is_file() else None
    problems += ["its digest is not the one that was given"] * (digest is not None and digest.lower() != found)
    file = None
    try:
        file = read_document(pack / EVIDENCE, EvidenceFile, FORMAT, FORMAT_VERSION)
    except InputError:
        if not problems:
            raise
    if file and not problems:
        try:
            computed, missing, verdicts = computed_from(pack, file)
            problems = list(_differences(pack, computed, exactly=True))
            problems += [f"{EVIDENCE} does not list what the records lack"] * (missing != file.missing)
            if problems and file.trilemma_version != __version__:
                problems, worded = list(_differences(pack, computed, exactly=False)), True
                version = file.trilemma_version[:20]
                made = f"The pack says that Trilemma {version} made it, and this one words or judges it otherwise"
                warnings.append(
                    Notice("other_version", f"{made}. Trust the verdicts here, or verify it with that one.")
                )
        except TrilemmaError as error:
            problems = [f"its records cannot be recomputed: {error}"]
    more = [f"and {len(problems) - _PROBLEMS_SHOWN:,} more"] * (len(problems) > _PROBLEMS_SHOWN)
    return Verification(
        verified=not problems and not worded,
        exit_code=1 if problems else 3 * worded,
        pack=str(pack),
        digest=found,
        files=len(files_in(pack)),
        verdicts=verdicts,
        problems=problems[:_PROBLEMS_SHOWN] + more,
        missing=missing,
        warnings=warnings,
    )


def _differences(pack: Path, computed: dict[str, bytes], *, exactly: bool) -> Iterator[str]:
    for name, content in computed.items():
        if not (pack / name).is_file():
            yield f"{name} is missing"
        elif name.endswith(".json"):
            try:
                yield from _unlike(json.loads((pack / name).read_bytes()), json.loads(content), name, words=exactly)
            except (ValueError, RecursionError):
                yield f"{name} is not JSON"
        elif exactly and (pack / name).read_bytes() != content:
            yield f"{name} is not the page that its records give"


def _unlike(stored: Any, found: Any, place: str, *, words: bool) -> Iterator[str]:
    """A later version may add keys, reword messages, and judge the same figures by a better rule."""
    if isinstance(stored, dict) and isinstance(found, dict):
        worded = () if words else _BY_ANOTHER_RULE
        for key in (key for key in (stored | found if words else stored) if key not in worded):
            yield from _unlike(stored.get(key), found.get(key), f"{place}, {key}", words=words)
    elif isinstance(stored, list) and isinstance(found, list) and len(stored) == len(found):
        for number, pair in enumerate(zip(stored, found, strict=True)):
            yield from _unlike(*pair, f"{place}, {number}", words=words)
    elif stored != found:
        numbers = all(isinstance(own, float) for own in (stored, found))
        if not (numbers and math.isclose(stored, found, rel_tol=1e-6, abs_tol=2e-6)):
            yield f"{place} is {str(stored)[:60]}, and the records give {str(found)[:60]}"
