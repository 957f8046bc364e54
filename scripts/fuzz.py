"""Fuzzes one of our parsers for a bounded time, guided by coverage. It needs `pip install atheris`.

usage: python -m scripts.fuzz streams|targets|formulas|requests|traces|spans|results [SECONDS]

For each place that fails, the shortest input is kept in tests/findings/, where the tests run it from then on.
"""

import os
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

FINDINGS = Path(__file__).absolute().parent.parent / "tests/findings"
_VALUE = re.compile(rb'"(?:[^"\\\n]|\\.)*"(?!\s*:)|-?\d[\d.eE+-]*|true|false|null|\[[^\[\]]{0,300}\]|\{[^{}]{0,300}\}')
_ODD_SHAPES = (b"null", b"true", b"[]", b"{}", b'""', b"[null]", b"[[1]]", b"[{}]", b'{"a":{}}')
_ODD_STRINGS = (b'"\\ud800"', b'"\\u0000"', b'"NaN"', b'"1e308"', b'"9999-12-31T23:59:59-23:59"')
_ODD_NUMBERS = (b"0", b"-1", b"0.5", b"1e-320", b"1e12", b"1e308", b"-1e308", b"1e999", b"NaN", b"9" * 19, b"9" * 400)
_ODD = (*_ODD_SHAPES, *_ODD_STRINGS, *_ODD_NUMBERS)
_files_by_place: dict[Path, Path] = {}  # where this run keeps the input for each place that failed


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Returns a changed input. Changing bytes mostly breaks the JSON, so most changes swap whole values."""
    rng = random.Random(seed)
    values = list(_VALUE.finditer(data))
    if rng.random() < 0.3 or not values:
        return atheris.Mutate(data, max_size)
    old = rng.choice(values)
    new = rng.choice(_ODD) if rng.random() < 0.8 else rng.choice(values)[0]
    if rng.random() < 0.15:
        return data.replace(old[0], new)[:max_size]
    return (data[: old.start()] + new + data[old.end() :])[:max_size]


def save_finding(name: str, data: bytes, error: Exception) -> None:
    """Saves an input under the name of the place where it failed, unless a shorter one is there."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    last = frames[-1]
    place = FINDINGS / name / f"{Path(last.filename).stem}-{last.name.strip('_<>')}-{type(error).__name__}"
    if place not in _files_by_place:
        # A file from an earlier run holds another fault in the same place, so the new one gets a number.
        candidates = [place, *(Path(f"{place}-{number}") for number in range(2, 999))]
        _files_by_place[place] = next(path for path in candidates if not path.exists())
    file = _files_by_place[place]
    if not file.exists():
        print(f"FINDING {file.name}: {str(error)[:200]!r}", flush=True)
    if not file.exists() or len(data) < file.stat().st_size:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


def main(name: str, seconds: str = "60") -> None:
    """Fuzzes the named target in a temporary folder."""
    sys.path.insert(0, str(FINDINGS.parent.parent))
    folder = Path(tempfile.mkdtemp(prefix="fuzz"))
    os.chdir(folder)
    with atheris.instrument_imports(include=["trilemma"]):
        from tests.fuzzing import TARGETS

        seeds = TARGETS[name].valid_inputs()
        for data in seeds:  # commands import their work late
            TARGETS[name].run(data)

    def run(data: bytes) -> None:
        try:
            TARGETS[name].run(data)
        except Exception as error:
            save_finding(name, data, error)

    corpus = folder / "corpus"
    corpus.mkdir()
    for number, data in enumerate(seeds):
        (corpus / str(number)).write_bytes(data)
    limits = [f"-max_total_time={int(seconds)}", "-timeout=20", "-rss_limit_mb=3000", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *limits, str(corpus)], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    main(*sys.argv[1:])
