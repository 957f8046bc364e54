"""The files that a command writes beside what it prints."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trilemma.errors import InputError

if TYPE_CHECKING:
    from trilemma.jobs.opened import Opened
    from trilemma.jobs.views import Result

FORMS = {
    "html": "write the report as one file that opens offline",
    "markdown": "write it as Markdown, for a pull request or a CI summary",
    "junit": "write the verdicts as JUnit XML",
    "csv": "write the figures as a table",
    "requests_csv": "write a row for each request",
}
AUTOSCALERS = {
    "hpa": "write the scaling policy as a Kubernetes HorizontalPodAutoscaler",
    "keda": "as a KEDA ScaledObject",
    "ray_serve": "as a Ray Serve autoscaling block",
}
WORKLOAD = {"workload": "write the calls to models as a CSV trace, for --trace of bench, predict and size"}
_NEVER_REPLACED = (".json", ".jsonl", ".toml", ".gz", ".py")


class Outputs:
    """Building one checks the paths, so that a long run is not made for a file that cannot be written."""

    def __init__(self, paths: Mapping[str, Path | None], inputs: Iterable[object] = ()) -> None:
        self.paths = {form: path for form, path in paths.items() if path}
        taken = {os.path.realpath(own) for own in inputs if isinstance(own, Path)}
        for form, path in self.paths.items():
            if problem := _problem(path, taken):
                raise InputError(f"--{form.replace('_', '-')}: {path} {problem}; name another file")
            taken.add(os.path.realpath(path))

    @property
    def autoscaler_flag(self) -> str | None:
        return next((f"--{form.replace('_', '-')}" for form in self.paths if form in AUTOSCALERS), None)

    def write(self, opened: "Opened[Result]") -> None:
        """A result without a policy has no autoscaler's file."""
        self.paths = {form: path for form, path in self.paths.items() if opened.policy or form not in AUTOSCALERS}
        if not self.paths:
            return
        from trilemma.jobs import views
        from trilemma.records.documents import write_whole
        from trilemma.report.autoscalers import FORMATS
        from trilemma.report.exports import as_csv
        from trilemma.report.pages.html import as_html
        from trilemma.report.pages.junit import as_junit
        from trilemma.report.pages.markdown import as_markdown

        writers = {"html": as_html, "markdown": as_markdown, "junit": as_junit}
        page = views.page_of(opened) if set(writers) & set(self.paths) else None
        for form, path in self.paths.items():
            if page and form in writers:
                content: Iterable[bytes] = [writers[form](page).encode()]
            elif opened.policy and form in AUTOSCALERS:
                content = [FORMATS[form](opened.policy).text.encode()]
            elif form in WORKLOAD:
                content = as_csv(opened.calls)
            else:
                content = views.csv_of(opened.result) if form == "csv" else views.requests_of(opened)
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from None
            write_whole(Path(os.path.realpath(path)), content)


def _problem(path: Path, taken: set[str]) -> str | None:
    try:
        if os.path.realpath(path) in taken:
            return "is also an input or another output of this command"
        if path.exists() and not path.is_file():
            return "is a folder or a device"
        if path.exists() and path.suffix.lower() in _NEVER_REPLACED:
            return "exists, and is no report"
        home = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    return None if home.is_dir() and os.access(home, os.W_OK) else f"cannot be written in {home}"
