"""Gives out a command's result, and lets a signal stop its work.

Results go to stdout and to the files that flags name. Progress, warnings and errors go to stderr. `--help` imports this
module, so it imports the builders and renderers only when there is something to write.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trilemma.cli.command import OutputArguments
from trilemma.errors import InputError, TrilemmaError
from trilemma.loadgen.settings import RunSettings
from trilemma.records.storage import encode_document
from trilemma.text import printable
from trilemma.workload.settings import WorkloadSettings

if TYPE_CHECKING:
    from trilemma.analysis.summary import LoadedResult
    from trilemma.records.manifest import Notice
    from trilemma.report.document import ReportDocument
    from trilemma.report.results import AnyResult

# A format's name is also its flag.
AUTOSCALER_FORMATS = ("hpa", "keda", "ray_serve")
FILE_FORMATS = ("html", "markdown", "junit", "csv", "requests_csv", *AUTOSCALER_FORMATS, "workload")


class ReportOutputs:
    """How a command gives out its result: the path for each format, and whether the terminal's report is verbose."""

    def __init__(
        self, paths: Mapping[str, Path | None], inputs: Iterable[object] = (), *, verbose: bool = False
    ) -> None:
        """Checks the paths at once, so that a long run is not made for a file that cannot be written."""
        from trilemma.report.formats import find_path_problem

        self.paths = {file_format: path for file_format, path in paths.items() if path}
        self.verbose = verbose
        taken = {os.path.realpath(path) for path in inputs if isinstance(path, Path)}
        for file_format, path in self.paths.items():
            if problem := find_path_problem(path, taken):
                raise InputError(f"{_format_flag(file_format)}: {path} {problem}; name another file")
            taken.add(os.path.realpath(path))

    @property
    def autoscaler_flag(self) -> str | None:
        """The first flag that asks for an autoscaler's file, if there is one."""
        return next((_format_flag(name) for name in self.paths if name in AUTOSCALER_FORMATS), None)

    def write(self, loaded: "LoadedResult[AnyResult]") -> dict[str, Path]:
        """Writes the files, and returns their paths by format. A result without a policy has no autoscaler's file."""
        paths = {name: path for name, path in self.paths.items() if loaded.autoscaler or name not in AUTOSCALER_FORMATS}
        if paths:
            _write_files(loaded, paths)
        return paths


def _format_flag(file_format: str) -> str:
    return f"--{file_format.replace('_', '-')}"


def _write_files(loaded: "LoadedResult[AnyResult]", paths: Mapping[str, Path]) -> None:
    from trilemma.capacity.autoscalers import AUTOSCALER_EXPORTERS
    from trilemma.report import formats, results, run_tables

    renderers = {"html": formats.render_html, "markdown": formats.render_markdown, "junit": formats.render_junit}
    document = results.build_document(loaded) if renderers.keys() & paths.keys() else None
    for file_format, path in paths.items():
        content: Iterable[bytes]
        if document and file_format in renderers:
            content = [renderers[file_format](document).encode()]
        elif loaded.autoscaler and file_format in AUTOSCALER_FORMATS:
            content = [AUTOSCALER_EXPORTERS[file_format](loaded.autoscaler).text.encode()]
        elif file_format == "workload":
            content = formats.render_csv(loaded.workload_rows)
        elif file_format == "csv":
            content = formats.render_csv(results.build_csv_rows(loaded.result))
        elif loaded.view is None:
            raise InputError("--requests-csv needs one run, with a record of each request; --csv writes the summary")
        else:
            content = run_tables.render_requests_csv(loaded.view)
        formats.write_report_file(path, content)


class CommandResult(Protocol):
    """What every command's result has."""

    exit_code: int
    warnings: "list[Notice]"


def prepare_outputs(
    arguments: OutputArguments, settings: WorkloadSettings, inputs: Iterable[object] = ()
) -> ReportOutputs:
    """Returns the outputs that the flags ask for. None may replace one of the inputs or a file that a setting names."""
    protected = list(inputs)
    for workload in (settings, *settings.segments):
        protected += [workload.prompt_source, workload.trace.file]
        if isinstance(workload, RunSettings):
            protected.append(workload.endpoint.ca)
    paths = {file_format: getattr(arguments, file_format) for file_format in FILE_FORMATS}
    return ReportOutputs(paths, protected, verbose=arguments.verbose)


def deliver(
    loaded: "LoadedResult[AnyResult]", outputs: ReportOutputs, *, as_json: bool, already_printed: Container[str] = ()
) -> int:
    """Prints a result, writes its files, and returns the exit code.

    A terminal gets the result even if a file then cannot be written. JSON is printed after the files are written, since
    an error would otherwise add a second document to stdout.
    """
    if as_json:
        written = outputs.write(loaded)
        print_json_or_report(loaded.result, as_json=True, already_printed=already_printed)
    else:
        print_json_or_report(loaded.result, as_json=False, already_printed=already_printed, verbose=outputs.verbose)
        written = outputs.write(loaded)
    for file_format, path in written.items():
        if file_format in AUTOSCALER_FORMATS:
            say(f"Wrote {path}. Its comments say what it needs, and what it leaves out.")
        else:
            say(f"Wrote {path}.")
    if outputs.autoscaler_flag and not loaded.autoscaler:
        say(f"No plan was found that has replicas and meets the targets, so {outputs.autoscaler_flag} wrote nothing.")
    return loaded.result.exit_code


def print_json_or_report(
    result: "AnyResult", *, as_json: bool, already_printed: Container[str] = (), verbose: bool = False
) -> int:
    """Prints a result as JSON or as its report, and returns its exit code."""

    def build() -> "ReportDocument":
        from trilemma.analysis.summary import LoadedResult
        from trilemma.report.results import build_document

        return build_document(LoadedResult(result))  # without the records, since a terminal draws no charts

    return print_json_or_document(result, build, as_json=as_json, already_printed=already_printed, verbose=verbose)


def print_json_or_document(
    result: CommandResult,
    build: Callable[[], "ReportDocument"],
    *,
    as_json: bool,
    already_printed: Container[str] = (),
    verbose: bool = True,
) -> int:
    """Prints a result as JSON or as the document that `build` returns, and returns its exit code.

    The warnings go to stderr, except those that were `already_printed` before the run.
    """
    if as_json:
        print_json(result)
        for warning in result.warnings:
            if warning.message not in already_printed:
                say(f"warning: {warning.message}")
    else:
        print_document(build(), already_printed=already_printed, verbose=verbose)
    return result.exit_code


def print_document(document: "ReportDocument", *, already_printed: Container[str] = (), verbose: bool = True) -> None:
    """Prints a document, then its warnings that were not `already_printed`, and then whether --verbose has more."""
    from trilemma.report import terminal

    with writing_result():
        terminal.print_to_stdout(document, verbose=verbose)
    warnings = [warning for warning in document.warnings if warning.message not in already_printed]
    if warnings:
        with contextlib.suppress(OSError):
            print(
                "", *terminal.wrap_warnings(warnings, terminal.terminal_width()), sep="\n", file=sys.stderr, flush=True
            )
    if not verbose and terminal.has_details(document):
        with writing_result():
            print(f"\n{terminal.VERBOSE_HINT}", flush=True)


def print_json(value: Any) -> None:
    """Prints one JSON document, in ASCII."""
    text = encode_document(value).decode().rstrip()
    if not text.isascii():  # a terminal acts on some characters that JSON lets through
        import json

        text = json.dumps(json.loads(text), indent=2)
    with writing_result():
        print(text.replace("\x7f", "\\u007f"), flush=True)


def print_error(error: TrilemmaError, *, as_json: bool, unknown: Sequence[str] = ()) -> None:
    """Prints an error. In JSON, the `unknown` keys are null: a script may read them without looking for `error`."""
    say(f"error: {error}")
    if as_json:
        no_result = {"verdict": None, "exit_code": error.exit_code, "requests": {"sent": 0, "ok": 0, "failed": 0}}
        with contextlib.suppress(InputError):
            print_json({"error": printable(str(error)), **no_result, **dict.fromkeys(unknown), "warnings": []})


def say(text: str) -> None:
    """Prints one line to stderr, made safe for a terminal. A closed stderr is ignored."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


class PrintedNotes(set[str]):
    """The notes that a command has printed, so that it prints none twice."""

    def say(self, text: str) -> None:
        """Prints a note to stderr, unless it has been printed."""
        if text not in self:
            self.add(text)
            say(text)


@contextlib.contextmanager
def writing_result() -> Iterator[None]:
    """Turns a failure to write to stdout into an InputError. A reader that has left, as `head` does, is no failure."""
    try:
        yield
    except BrokenPipeError:
        pass
    except OSError as error:
        raise InputError(f"cannot write the result to stdout: {error.strerror}; any run folder is kept") from None


@contextlib.contextmanager
def on_stop_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Makes Ctrl-C, SIGTERM and SIGHUP call `stop` in place of raising an exception or ending the process."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
