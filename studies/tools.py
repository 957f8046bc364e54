"""What the studies share: running a command once, and writing results into a page."""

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


def trilemma(*words: object, may_refuse: bool = False) -> dict:
    done = subprocess.run([sys.executable, "-m", "trilemma", *map(str, words), "--json"], stdout=subprocess.PIPE)
    if done.returncode not in (0, 1, 3) and not (may_refuse and done.returncode == 2):
        sys.exit(f"`trilemma {words[0]}` ended with {done.returncode}, so the study stops")
    return json.loads(done.stdout)


def kept(name: str, work: Callable[[], dict]) -> dict:
    """A step's result. One that the folder already holds is not measured again."""
    if not (file := Path(f"{name}.json")).exists():
        print(f"== {name}", file=sys.stderr, flush=True)
        file.write_text(json.dumps(work()))
    return json.loads(file.read_text())


def enter(usage: str, name: str) -> None:
    if sys.argv[2:] or any(word.startswith("-") for word in sys.argv[1:]):
        sys.exit(usage)
    folder = Path(sys.argv[1] if sys.argv[1:] else f"runs/{name}-{datetime.now():%Y-%m-%d_%H%M%S}")
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


def records(folder: str | Path) -> list[dict]:
    files = sorted(Path(folder).rglob("requests.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name, family = (re.search(rf"(?m)^{key}\s*: (.*)", info) for key in ("model name", "cpu family"))
    kind = f"{name[1]} (family {family[1]})" if name and family else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of an {kind}" if kind[0] in "AIa" else kind


def publish(page: str, *parts: str) -> None:
    file = DOCS / page
    file.write_text(_RESULTS.sub(lambda _: "\n" + "\n\n".join(parts) + "\n\n", file.read_text()))
    print(f"The page is {file}, and the reports are in {Path.cwd()}.")
