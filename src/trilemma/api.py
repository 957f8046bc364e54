"""The Python API. It offers the same loads, targets and reports as the command line."""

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
from typing import Any

from trilemma.analysis.overrides import RunOverrides
from trilemma.analysis.settings import REPORT_FIELDS, AnalysisSettings
from trilemma.analysis.summary import LoadedResult, Summary
from trilemma.config.schema import Layer, SettingField
from trilemma.errors import InputError
from trilemma.files.text import open_stored
from trilemma.loadgen.bench import Benchmark, prepare_benchmark
from trilemma.loadgen.function_worker import Usage
from trilemma.loadgen.settings import BENCH_FIELDS, RunSettings
from trilemma.project import load_settings, read_keywords
from trilemma.records.storage import RECORDS_FILE, encode_document
from trilemma.report.formats import find_path_problem, render_html, render_notebook, write_report_file
from trilemma.report.results import AnyResult, build_document, open_result
from trilemma.report.sweep import describe_stage
from trilemma.report.terminal import RunProgress, render_text
from trilemma.sweeps.settings import IGNORED_BY_SWEEP, SWEEP_FIELDS, SweepSettings
from trilemma.sweeps.stages import SweepStage
from trilemma.sweeps.summary import SweepSummary
from trilemma.sweeps.sweep import Sweep
from trilemma.text import printable

__all__ = ["Result", "Usage", "bench", "bench_async", "open_run", "sweep"]

_Subject = str | Callable[..., Any] | None  # a URL, a function, or None for the URL in the config file
_PathLike = str | os.PathLike[str]
_log = logging.getLogger("trilemma")


class Result:
    """A judged run or sweep. `summary` is the document that `--json` prints, and `print(result)` shows its report."""

    def __init__(self, loaded: LoadedResult[AnyResult]) -> None:
        self._loaded = loaded
        self.summary: dict[str, Any] = json.loads(encode_document(loaded.result))
        self.verdict: str | None = self.summary["verdict"]
        self.exit_code: int = loaded.result.exit_code
        self.folder = Path(self.summary["run"] or "").absolute()

    def records(self) -> Iterator[dict[str, Any]]:
        """Yields a record for each request, in the order in which they ended.

        In a sweep, or in a gateway's folder of runs, a record's `stage` names the run that it belongs to.
        """
        for stage in self._list_stages():
            with open_stored(self.folder / stage / RECORDS_FILE) as lines:
                for line in lines:
                    if not line.rstrip().endswith("}"):  # a kill can tear the last line
                        continue
                    record = json.loads(line)
                    if stage:
                        record["stage"] = stage
                    yield record

    def _list_stages(self) -> list[str]:
        """Returns the subfolders that hold records. The one of a single run is the empty name."""
        result = self._loaded.result
        if isinstance(result, SweepSummary):
            return [stage["run"] for stage in self.summary["stages"]]
        if not isinstance(result, Summary) or result.source == "imported":
            raise InputError("only a run or a sweep of Trilemma's has records; `report --requests-csv` writes others'")
        if (self.folder / RECORDS_FILE).exists():
            return [""]
        return sorted(file.parent.name for file in self.folder.glob(f"*/{RECORDS_FILE}")) or [""]

    def write_html(self, file: _PathLike) -> None:
        """Writes the report as one HTML file that opens offline."""
        path = Path(file)
        if problem := find_path_problem(path):
            raise InputError(f"{path} {problem}; name another file")
        write_report_file(path, [render_html(build_document(self._loaded)).encode()])

    def __str__(self) -> str:
        document = build_document(LoadedResult(self._loaded.result))  # without the records, since text has no charts
        lines = [render_text(document)]
        if document.warnings:
            lines.append("")
        lines += [f"warning: {printable(warning.message)}" for warning in document.warnings]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<trilemma.Result verdict={self.verdict} folder={str(self.folder)!r}>"

    def _repr_html_(self) -> str:
        """Returns the HTML report, which a notebook shows in place of the object."""
        return render_notebook(build_document(self._loaded))


def bench(
    subject: _Subject = None,
    /,
    *,
    out: _PathLike | None = None,
    config: _PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Measures a URL or a function. Each setting is a flag of `trilemma bench`, with _ for -.

    It blocks, so it also works inside a running event loop; an async function then runs on a loop of its own.
    Bad settings raise TrilemmaError. Ctrl-C keeps what was measured, and is raised again.
    """
    with _event_loop_for(subject) as loop:
        benchmark = _prepare_benchmark(subject, out, config, settings, loop)
        return _start_benchmark(benchmark, progress).wait()


async def bench_async(
    subject: _Subject = None,
    /,
    *,
    out: _PathLike | None = None,
    config: _PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Measures as `bench` does, but leaves the running event loop free. An async function runs on that loop."""
    loop = asyncio.get_running_loop()
    benchmark = await asyncio.to_thread(_prepare_benchmark, subject, out, config, settings, loop)
    job = _start_benchmark(benchmark, progress)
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
    out: _PathLike | None = None,
    config: _PathLike | None = None,
    twin: _PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Finds the saturation of a URL or a function, and the highest rate that meets the targets.

    Each setting is a flag of `trilemma sweep`. It blocks and fails as `bench` does. An earlier `out` resumes.
    """
    arguments = _read_arguments(subject, settings, SWEEP_FIELDS)
    loaded = load_settings(SweepSettings, arguments, _as_path(config), _log.warning, ignored=IGNORED_BY_SWEEP)
    with _event_loop_for(subject) as loop:
        function = (subject, loop) if callable(subject) and loop else None
        search = Sweep(loaded, _as_path(out), _log.warning, twin=_as_path(twin), function=function)

        def show_stage(stage: SweepStage) -> None:
            if progress:
                print(describe_stage(stage), file=sys.stderr)

        def run() -> Result:
            search.run(show_stage)
            return Result(LoadedResult(search.summary()))

        return _BackgroundJob(run, search.interrupt).wait()


def open_run(folder: _PathLike, /, *, targets: str | Iterable[str] | None = None, **settings: Any) -> Result:
    """Recomputes a stored result or reads another tool's, against its own targets and prices or new ones."""
    arguments = read_keywords({"targets": targets, **settings}, REPORT_FIELDS)
    overrides = RunOverrides(load_settings(AnalysisSettings, arguments))
    return Result(open_result(Path(folder), overrides))


def _prepare_benchmark(
    subject: _Subject,
    out: _PathLike | None,
    config: _PathLike | None,
    keywords: dict[str, Any],
    loop: asyncio.AbstractEventLoop | None,
) -> Benchmark:
    arguments = _read_arguments(subject, keywords, BENCH_FIELDS)
    settings = load_settings(RunSettings, arguments, _as_path(config), _log.warning)
    function = (subject, loop) if callable(subject) and loop else None
    return prepare_benchmark(settings, _as_path(out), _log.warning, function=function)


def _read_arguments(subject: _Subject, keywords: dict[str, Any], allowed: list[SettingField]) -> Layer:
    if subject is not None and not callable(subject):
        keywords = {**keywords, "url": subject}
    return read_keywords(keywords, allowed)


def _as_path(path: _PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _start_benchmark(benchmark: Benchmark, progress: bool) -> "_BackgroundJob":
    def run() -> Result:
        if progress:
            with RunProgress() as show_progress:
                benchmark.run(show_progress)
        else:
            benchmark.run(lambda status: None)
        return Result(benchmark.load_result())

    return _BackgroundJob(run, benchmark.interrupt)


class _BackgroundJob:
    """Runs work on a thread, so that an interruption of the caller cannot land in the middle of a write."""

    def __init__(self, work: Callable[[], Result], interrupt: Callable[[], None]) -> None:
        self.interrupt = interrupt
        self.outcome = Future[Result]()
        self.outcome.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=[work], name="trilemma", daemon=True).start()

    def wait(self) -> Result:
        """Returns the result. After Ctrl-C it stops the work, waits until that is stored, and raises again."""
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
def _event_loop_for(subject: _Subject) -> Iterator[asyncio.AbstractEventLoop | None]:
    """Runs an event loop on a thread for as long as a function is measured. A URL needs none."""
    if not callable(subject):
        yield None
        return
    started = Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]]()

    async def serve() -> None:
        finished = asyncio.Event()
        started.set_result((asyncio.get_running_loop(), finished))
        await finished.wait()

    threading.Thread(target=asyncio.run, args=[serve()], name="trilemma loop", daemon=True).start()
    loop, finished = started.result()
    try:
        yield loop
    finally:
        with contextlib.suppress(RuntimeError):  # the function may have closed the loop
            loop.call_soon_threadsafe(finished.set)
