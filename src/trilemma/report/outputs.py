"""Checks and writes the files that a command makes beside what it prints.

Every command's flags import this module, so it imports the builders and renderers only when there is a file to write.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trilemma.errors import InputError

if TYPE_CHECKING:
    from trilemma.analysis.summary import LoadedResult
    from trilemma.report.results import AnyResult

# A format's name is also its flag.
AUTOSCALER_FORMATS = ("hpa", "keda", "ray_serve")
FILE_FORMATS = ("html", "markdown", "junit", "csv", "requests_csv", *AUTOSCALER_FORMATS, "workload")

_NEVER_REPLACED_SUFFIXES = (".json", ".jsonl", ".toml", ".gz", ".py")


class ReportOutputs:
    """How a command gives out its result: the path for each format, and whether the terminal's report is verbose."""

    def __init__(
        self, paths: Mapping[str, Path | None], inputs: Iterable[object] = (), *, verbose: bool = False
    ) -> None:
        """Checks the paths at once, so that a long run is not made for a file that cannot be written."""
        self.paths = {file_format: path for file_format, path in paths.items() if path}
        self.verbose = verbose
        taken = {os.path.realpath(path) for path in inputs if isinstance(path, Path)}
        for file_format, path in self.paths.items():
            if problem := _find_path_problem(path, taken):
                raise InputError(f"{_format_flag(file_format)}: {path} {problem}; name another file")
            taken.add(os.path.realpath(path))

    @property
    def autoscaler_flag(self) -> str | None:
        """The first flag that asks for an autoscaler's file, if there is one."""
        return next((_format_flag(name) for name in self.paths if name in AUTOSCALER_FORMATS), None)

    def write(self, loaded: "LoadedResult[AnyResult]") -> dict[str, Path]:
        """Writes the files, and returns their paths by format. A result without a policy has no autoscaler's file."""
        paths = {name: path for name, path in self.paths.items() if loaded.policy or name not in AUTOSCALER_FORMATS}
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
        elif loaded.policy and file_format in AUTOSCALER_FORMATS:
            content = [AUTOSCALER_EXPORTERS[file_format](loaded.policy).text.encode()]
        elif file_format == "workload":
            content = formats.render_csv(loaded.calls)
        elif file_format == "csv":
            content = formats.render_csv(results.build_csv_rows(loaded.result))
        elif loaded.part is None:
            raise InputError("--requests-csv needs one run, with a record of each request; --csv writes the summary")
        else:
            content = run_tables.render_requests_csv(loaded.part)
        write_report_file(path, content)


def write_report_file(path: Path, content: Iterable[bytes]) -> None:
    """Writes a file whole or not at all, in a folder that is made if need be. A link is followed, and not replaced."""
    from trilemma.records.storage import write_atomically

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    write_atomically(Path(os.path.realpath(path)), content)


def _find_path_problem(path: Path, taken: set[str]) -> str | None:
    try:
        if os.path.realpath(path) in taken:
            return "is also an input or another output of this command"
        if path.exists() and not path.is_file():
            return "is a folder or a device"
        if path.exists() and path.suffix.lower() in _NEVER_REPLACED_SUFFIXES:
            return "exists, and is no report"
        folder = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return None if folder.is_dir() and os.access(folder, os.W_OK) else f"cannot be written in {folder}"
