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


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Returns a changed input. Changing bytes mostly breaks the JSON, so most changes swap whole values."""
    draw = random.Random(seed)
    values = list(_VALUE.finditer(data))
    if draw.random() < 0.3 or not values:
        return atheris.Mutate(data, max_size)
    old = draw.choice(values)
    new = draw.choice(_ODD) if draw.random() < 0.8 else draw.choice(values)[0]
    changed = data.replace(old[0], new) if draw.random() < 0.15 else data[: old.start()] + new + data[old.end() :]
    return changed[:max_size]


def save_finding(name: str, data: bytes, error: Exception) -> None:
    """Saves an input under the name of the place where it failed, unless a shorter one is there."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    file = FINDINGS / name / f"{Path(frames[-1].filename).stem}-{frames[-1].name.strip('_<>')}-{type(error).__name__}"
    if file not in _seen and file.exists():  # a new fault in a place that had one
        numbered = (Path(f"{file}-{number}") for number in range(2, 999))
        _seen[file] = next(path for path in numbered if not path.exists())
    kept = _seen.setdefault(file, file)
    if not kept.exists():
        print(f"FINDING {kept.name}: {str(error)[:200]!r}", flush=True)
    if not kept.exists() or len(data) < kept.stat().st_size:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(data)


_seen: dict[Path, Path] = {}


def main(name: str, seconds: str = "60") -> None:
    """Fuzzes the named target in a temporary folder."""
    sys.path.insert(0, str(FINDINGS.parent.parent))
    folder = Path(tempfile.mkdtemp(prefix="fuzz"))
    os.chdir(folder)
    with atheris.instrument_imports(include=["trilemma"]):
        from tests.fuzzing import TARGETS

        seeds = TARGETS[name].sound_inputs()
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
