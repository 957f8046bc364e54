"""What `import trilemma` gives: the same loads, targets and reports as the command line."""

import asyncio
import contextlib
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trilemma.analysis.settings import REPORT_FIELDS, AnalysisSettings
from trilemma.config.schema import Layer, SettingField
from trilemma.errors import InputError
from trilemma.loadgen.bench import Benchmark, prepare_benchmark
from trilemma.loadgen.function_worker import Usage
from trilemma.loadgen.settings import BENCH_FIELDS, RunSettings
from trilemma.project import load_settings, read_keywords
from trilemma.records.storage import RECORDS_FILE, encode_document
from trilemma.report.outputs import ReportOutputs
from trilemma.report.progress import RunProgress
from trilemma.sweeps.settings import IGNORED_BY_SWEEP, SWEEP_FIELDS, SweepSettings

if TYPE_CHECKING:
    from trilemma.analysis.summary import LoadedResult
    from trilemma.jobs.views import Result as Document

__all__ = ["Result", "Usage", "bench", "bench_async", "open_run", "sweep"]

_Subject = str | Callable[..., Any] | None
_Place = str | os.PathLike[str]
_log = logging.getLogger("trilemma")


class Result:
    """A judged run or sweep. `summary` is the document that `--json` prints, and `print(result)` shows it."""

    def __init__(self, opened: "LoadedResult[Document]") -> None:
        self._opened, self._summary = opened, opened.result
        self.summary: dict[str, Any] = json.loads(encode_document(opened.result))
        self.verdict: str | None = self.summary["verdict"]
        self.exit_code: int = opened.result.exit_code
        self.folder = Path(self.summary["run"] or "").absolute()

    def records(self) -> Iterator[dict[str, Any]]:
        """One for each request, in the order in which they ended. In a folder of runs, each has its `stage`."""
        if self.summary.get("source", "imported") == "imported":
            raise InputError("only a run or a sweep of Trilemma's has records; `report --requests-csv` writes others'")
        stages = [own["run"] for own in self.summary["stages"]] if "max_rate" in self.summary else []
        if "routes" in self.summary and not (self.folder / RECORDS_FILE).exists():
            stages = sorted(own.parent.name for own in self.folder.glob(f"*/{RECORDS_FILE}"))
        for stage in stages or [""] * ("max_rate" not in self.summary):
            with (self.folder / stage / RECORDS_FILE).open(encoding="utf-8-sig") as lines:
                records = (json.loads(line) for line in lines if line.rstrip().endswith("}"))
                yield from (record | {"stage": stage} if stage else record for record in records)

    def write_html(self, file: _Place) -> None:
        """The report, as one file that opens offline."""
        ReportOutputs({"html": Path(file)}).write(self._opened)

    def __str__(self) -> str:
        from trilemma.jobs.views import board_of
        from trilemma.report.columns import lines_of
        from trilemma.text import printable

        warnings = [f"warning: {printable(warning.message)}" for warning in self._summary.warnings]
        lines = lines_of(board_of(self._summary))
        return "\n".join([*(line.plain for line in lines), *[""] * bool(warnings), *warnings])

    def __repr__(self) -> str:
        return f"<trilemma.Result verdict={self.verdict} folder={str(self.folder)!r}>"


def bench(
    subject: _Subject = None,
    /,
    *,
    out: _Place | None = None,
    config: _Place | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Measures a URL or a function. Each setting is a flag of `trilemma bench`, with _ for -.

    It blocks, so it also works inside a running event loop; an async function then runs on a loop of its own.
    Bad settings raise TrilemmaError. Ctrl-C keeps what was measured, and is raised again.
    """
    with _own_loop() if callable(subject) else contextlib.nullcontext() as loop:
        return _benching(_prepared(subject, out, config, settings, loop), progress).wait()


async def bench_async(
    subject: _Subject = None,
    /,
    *,
    out: _Place | None = None,
    config: _Place | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """As `bench`, but it leaves the running event loop free, and an async function runs on that loop."""
    prepared = await asyncio.to_thread(_prepared, subject, out, config, settings, asyncio.get_running_loop())
    job = _benching(prepared, progress)
    outcome = asyncio.wrap_future(job.outcome)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        job.interrupt()
        await asyncio.wait([outcome])
        raise


def sweep(
    subject: _Subject = None,
    /,
    *,
    out: _Place | None = None,
    config: _Place | None = None,
    twin: _Place | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Finds the saturation of a URL or a function, and the highest rate that meets the targets.

    Each setting is a flag of `trilemma sweep`. It blocks and fails as `bench` does. An earlier `out` resumes.
    """
    from trilemma.analysis.summary import LoadedResult
    from trilemma.report.sweep import describe_stage
    from trilemma.sweeps.settings import sweep_settings
    from trilemma.sweeps.sweep import Sweep

    given = sweep_settings(
        load_settings(
            SweepSettings,
            _entries(subject, settings, SWEEP_FIELDS),
            _path(config),
            _log.warning,
            ignored=IGNORED_BY_SWEEP,
        )
    )
    with _own_loop() if callable(subject) else contextlib.nullcontext() as loop:
        function = (subject, loop) if callable(subject) and loop else None
        search = Sweep(given, _path(out), _log.warning, twin=_path(twin), function=function)

        def work() -> Result:
            search.run(lambda stage: print(describe_stage(stage), file=sys.stderr) if progress else None)
            return Result(LoadedResult(search.summary()))

        return _Job(work, search.interrupt).wait()


def open_run(folder: _Place, /, *, targets: str | Iterable[str] | None = None, **others: Any) -> Result:
    """Recomputes a stored result or reads another tool's, against its own targets and prices or new ones."""
    from trilemma.analysis.overrides import RunOverrides
    from trilemma.report.results import open_result

    settings = load_settings(AnalysisSettings, read_keywords({"targets": targets, **others}, REPORT_FIELDS))
    return Result(open_result(Path(folder), RunOverrides(settings)))


def _prepared(
    subject: _Subject,
    out: _Place | None,
    config: _Place | None,
    keywords: dict[str, Any],
    loop: asyncio.AbstractEventLoop | None,
) -> Benchmark:
    settings = load_settings(RunSettings, _entries(subject, keywords, BENCH_FIELDS), _path(config), _log.warning)
    function = (subject, loop) if callable(subject) and loop else None
    return prepare_benchmark(settings, _path(out), _log.warning, function=function)


def _entries(subject: _Subject, keywords: dict[str, Any], known: list[SettingField]) -> Layer:
    return read_keywords(keywords if callable(subject) or subject is None else keywords | {"url": subject}, known)


def _path(place: _Place | None) -> Path | None:
    return None if place is None else Path(place)


def _benching(bench: Benchmark, progress: bool) -> "_Job":
    def work() -> Result:
        with RunProgress() if progress else contextlib.nullcontext() as shown:
            bench.run(shown or (lambda _: None))
        return Result(bench.opened())

    return _Job(work, bench.interrupt)


class _Job:
    """Runs on a thread, so that an interruption of the caller cannot land in the middle of a write."""

    def __init__(self, work: Callable[[], Result], interrupt: Callable[[], None]) -> None:
        self.interrupt, self.outcome = interrupt, Future[Result]()
        self.outcome.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=[work], name="trilemma", daemon=True).start()

    def wait(self) -> Result:
        try:
            return self.outcome.result()
        except KeyboardInterrupt as interruption:
            self.interrupt()
            interruption.add_note(f"What had been measured is in {self.outcome.result().folder}.")
            raise

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self.outcome.set_result(work())
        except BaseException as error:
            self.outcome.set_exception(error)


@contextlib.contextmanager
def _own_loop() -> Iterator[asyncio.AbstractEventLoop]:
    started = Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]]()

    async def serve() -> None:
        started.set_result((asyncio.get_running_loop(), done := asyncio.Event()))
        await done.wait()

    threading.Thread(target=asyncio.run, args=[serve()], name="trilemma loop", daemon=True).start()
    loop, done = started.result()
    try:
        yield loop
    finally:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(done.set)
