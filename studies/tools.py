"""What the studies share: running commands, resuming after an interruption, and writing results into a page."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from pathlib import Path

DOCS = Path(__file__).absolute().parent.parent / "docs"
_RESULTS = re.compile(r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)")
_VERDICT_EXIT_CODES = (0, 1, 3)
_BAD_INPUT_EXIT_CODE = 2


def trilemma(*arguments: object, may_refuse: bool = False) -> dict:
    """Runs a command and returns its JSON. Any verdict is fine, but an error ends the study.

    With `may_refuse`, a refusal of the input is returned too, as JSON with the key `error`.
    """
    done = subprocess.run([sys.executable, "-m", "trilemma", *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    is_allowed_refusal = may_refuse and done.returncode == _BAD_INPUT_EXIT_CODE
    if done.returncode not in _VERDICT_EXIT_CODES and not is_allowed_refusal:
        sys.exit(f"`trilemma {arguments[0]}` ended with {done.returncode}, so the study stops")
    return json.loads(done.stdout)


def run_once(name: str, step: Callable[[], dict]) -> dict:
    """Returns a step's result, and saves it. A step whose result is already in the folder is not run again."""
    file = Path(f"{name}.json")
    if not file.exists():
        print(f"== {name}", file=sys.stderr, flush=True)
        file.write_text(json.dumps(step()))
    return json.loads(file.read_text())


def enter_folder(usage: str, study_name: str) -> None:
    """Changes into the folder that the command line names, or into a new one under runs/."""
    arguments = sys.argv[1:]
    if len(arguments) > 1 or any(argument.startswith("-") for argument in arguments):
        sys.exit(usage)
    folder = Path(arguments[0] if arguments else f"runs/{study_name}-{datetime.now():%Y-%m-%d_%H%M%S}")
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


def read_records(folder: str | Path) -> list[dict]:
    """Returns the records of every run under a folder."""
    files = sorted(Path(folder).rglob("requests.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def format_table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table."""
    lines = [_format_row(titles), "|---" * len(titles) + "|"]
    lines += map(_format_row, rows)
    return "\n".join(lines)


def _format_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def describe_machine() -> str:
    """Returns the processor as it reads after "Measured on"."""
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"(?m)^model name\s*: (.*)", info)
    family = re.search(r"(?m)^cpu family\s*: (.*)", info)
    processor = f"{name[1]} (family {family[1]})" if name and family else platform.machine()
    if processor.startswith(("A", "I", "a")):  # "an" fits AMD, Intel and aarch64
        return f"{len(os.sched_getaffinity(0))} cores of an {processor}"
    return processor


def publish(page: str, paragraphs: Iterable[str]) -> None:
    """Replaces the results in a page of docs/benchmarks/, and leaves its other text alone."""
    file = DOCS / "benchmarks" / page
    results = "\n" + "\n\n".join(paragraphs) + "\n\n"
    file.write_text(_RESULTS.sub(lambda _: results, file.read_text()))
    print(f"The page is {file}, and the reports are in {Path.cwd()}.")
