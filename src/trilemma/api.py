"""What `import trilemma` gives: the same loads, targets and reports as the command line."""

import asyncio
import contextlib
import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from trilemma.jobs.bench import Bench, prepare
from trilemma.jobs.keywords import entries_of
from trilemma.jobs.options import BENCH_KEYS, REPORT_KEYS
from trilemma.jobs.settings import Settings
from trilemma.load.function_results import Usage
from trilemma.records.folder import RECORDS
from trilemma.report.progress import Progress

if TYPE_CHECKING:
    from trilemma.judge.summary import Summary

__all__ = ["Result", "Usage", "bench", "bench_async", "open_run"]

_Subject = str | Callable[..., Any] | None
_Place = str | os.PathLike[str]
_log = logging.getLogger("trilemma")


class Result:
    """A judged run. `summary` is the document that `--json` prints, and `print(result)` shows the scoreboard."""

    def __init__(self, summary: "Summary") -> None:
        self._summary = summary
        self.summary: dict[str, Any] = json.loads(msgspec.json.encode(summary))
        self.verdict: str | None = self.summary["verdict"]
        self.exit_code: int = summary.exit_code
        self.folder = Path(summary.run or "").absolute()

    def records(self) -> Iterator[dict[str, Any]]:
        """One for each request, in the order in which they ended."""
        with (self.folder / RECORDS).open(encoding="utf-8-sig") as lines:
            yield from (json.loads(line) for line in lines if line.rstrip().endswith("}"))

    def __str__(self) -> str:
        from trilemma.report.scoreboard import scoreboard
        from trilemma.text import printable

        warnings = [f"warning: {printable(warning.message)}" for warning in self._summary.warnings]
        return "\n".join([*(line.plain for line in scoreboard(self._summary)), *[""] * bool(warnings), *warnings])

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
        job = _Job(_prepared(subject, out, config, settings, loop), progress)
        try:
            return job.outcome.result()
        except KeyboardInterrupt as interruption:
            job.bench.interrupt()
            interruption.add_note(f"What had been measured is in {job.outcome.result().folder}.")
            raise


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
    job = _Job(await asyncio.to_thread(_prepared, subject, out, config, settings, asyncio.get_running_loop()), progress)
    outcome = asyncio.wrap_future(job.outcome)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        job.bench.interrupt()
        await asyncio.wait([outcome])
        raise


def open_run(folder: _Place, /, *, targets: str | Iterable[str] | None = None, **others: Any) -> Result:
    """Recomputes a stored run, against its own targets and prices or new ones, as `trilemma report` does."""
    from trilemma.jobs.report import recompute

    return Result(recompute(Path(folder), Settings(entries_of({"targets": targets, **others}, REPORT_KEYS))))


def _prepared(
    subject: _Subject,
    out: _Place | None,
    config: _Place | None,
    keywords: dict[str, Any],
    loop: asyncio.AbstractEventLoop | None,
) -> Bench:
    given = entries_of(keywords if callable(subject) or subject is None else keywords | {"url": subject}, BENCH_KEYS)
    settings = Settings(given, None if config is None else Path(config), _log.warning)
    function = (subject, loop) if callable(subject) and loop else None
    return prepare(settings, None if out is None else Path(out), _log.warning, function=function)


class _Job:
    """Runs on a thread, so that an interruption of the caller cannot land in the middle of a write."""

    def __init__(self, bench: Bench, progress: bool) -> None:
        self.bench, self.outcome = bench, Future[Result]()
        self.outcome.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=[progress], name="trilemma bench", daemon=True).start()

    def _run(self, progress: bool) -> None:
        try:
            with Progress(self.bench.traffic.window) if progress else contextlib.nullcontext() as shown:
                self.bench.run(shown or (lambda _: None))
            self.outcome.set_result(Result(self.bench.summary()))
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
