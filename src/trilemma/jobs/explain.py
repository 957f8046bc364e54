"""Explains traces from files and runs, or a formula that the user typed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from trilemma.errors import InputError
from trilemma.explain.asks import Change
from trilemma.explain.attributes import KNOWN
from trilemma.explain.budgets import why_not_judged
from trilemma.explain.calls import calls_of
from trilemma.explain.columns import Collector
from trilemma.explain.explanation import Question, explain, pipelines_of
from trilemma.explain.formula import text_of
from trilemma.explain.reading import SUFFIXES, NoSpansError, read_spans
from trilemma.explain.result import Explanation
from trilemma.explain.runs import Run
from trilemma.explain.span import Span
from trilemma.explain.typed import Typed
from trilemma.jobs.opened import Opened
from trilemma.jobs.settings import Notify, Settings
from trilemma.jobs.span_prices import pricing_for
from trilemma.judge.targets import Target
from trilemma.records.documents import folder_with
from trilemma.records.folder import MANIFEST, RunReader
from trilemma.records.manifest import Notice
from trilemma.records.served import served_runs
from trilemma.records.tracing import SPANS
from trilemma.units import counted

_MOST_CHANGES = 20


def explain_files(
    paths: Sequence[Path], settings: Settings, changes: Sequence[Change], notify: Notify, *, workload: bool = False
) -> Opened[Explanation]:
    """With a run among them, only the spans of its measured requests count."""
    paths = [own for path in paths for own in _spans_of_a_gateway(path) or [path]]
    folders = {path: folder for path in paths if (folder := folder_with(path, MANIFEST))}
    runs = [Run(folder, RunReader(folder).manifest) for folder in folders.values()]
    files = [own for path in paths for own in (_received(folders[path]) if path in folders else _files_in(path))]
    question = replace(_question(settings, changes, notify), pricing=pricing_for(settings, [o.manifest for o in runs]))
    faults, collector = Counter[str](), Collector(settings["group_by"])
    empty = list[NoSpansError]()
    for file in files:
        try:
            for read in read_spans(file, KNOWN | {settings["group_by"] or ""}, faults):
                ours = _joined(read, runs) if runs else read
                faults["not_of_the_run"] += (len(read) - len(ours)) * (file.parent not in folders.values())
                collector.add(ours)
        except NoSpansError as error:
            empty.append(error)
    if len(empty) == len(files) and not runs:
        raise empty[0]
    for run in runs:
        for made in run.spans():
            collector.add(made)
    if changes and any(run.timed["overlapping"] > run.timed["laid"] for run in runs):
        raise InputError("--what-if needs spans: this run has only durations, which overlap in an unknown way")
    spans, subject = collector.spans(), str(paths[0]) + f" and {len(paths) - 1:,} more" * (len(paths) > 1)
    pipelines = pipelines_of(spans, question, faults)
    result = explain(spans, pipelines, question, faults, subject)
    result.warnings += [Notice("no_spans", f"Left out: {own}.") for own in empty]
    if settings["group_by"] and not spans.groups:
        result.warnings.append(Notice("no_such_stage", f"No span has the attribute {settings['group_by']}."))
    for run in runs:
        _allow_for(run, result)
    return Opened(result, calls=calls_of(pipelines) if workload else ())


def explain_formula(settings: Settings, changes: Sequence[Change], notify: Notify) -> Opened[Explanation]:
    if settings["formula"] is None:
        raise InputError("name files of traces or a run, or give --formula with a --stage for each of its terms")
    typed, faults = Typed(settings["formula"], settings["stage"], settings["seed"]), Counter[str]()
    question, spans = replace(_question(settings, changes, notify), stated=typed.concurrent), typed.spans()
    result = explain(spans, pipelines_of(spans, question, faults), question, faults, "a typed formula")
    result.source, main = "simulated", result.types[0]
    result.formula = main.formula = main.short_formula = text_of(settings["formula"])
    said = "Stages are drawn independently. If they are slow together, as under load, the real tail is longer."
    result.warnings.append(Notice("independent_stages", said))
    return Opened(result)


def _joined(spans: list[Span], runs: list[Run]) -> list[Span]:
    for run in runs:
        run.joined.update(own.trace for own in spans if own.trace in run.ids)
    return [own for own in spans if any(own.trace in run.ids for run in runs)]


def _question(settings: Settings, changes: Sequence[Change], notify: Notify) -> Question:
    if len(changes) > _MOST_CHANGES:
        raise InputError(f"--what-if may be given up to {_MOST_CHANGES} times")
    return Question(
        until=settings["until"],
        answer=settings["answer_stage"],
        ignored=settings["ignore"],
        models=settings["model_stage"],
        changes=changes,
        targets=list(_targets(settings, notify)),
    )


def _targets(settings: Settings, notify: Notify) -> Iterator[Target]:
    """A file's targets are also for other commands, so those that traces cannot judge are passed over."""
    typed, passed = settings.place("targets") == "--target", []
    for target in (*settings["targets"], *settings["stage_targets"] * (not typed)):
        reason = why_not_judged(target, settings["until"])
        of_a_segment = not typed and target.segment and target not in settings["stage_targets"]
        if reason and typed and not settings["preset"]:
            raise InputError(f"target {target.full_text[:80]!r} cannot be judged here: {reason}")
        if reason or of_a_segment:
            passed.append(target.full_text)
        else:
            yield target
    if passed:
        notify(f"Not judged on traces: {', '.join(passed)}.")


def _files_in(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = sorted(own for own in path.iterdir() if own.name.lower().removesuffix(".gz").endswith(SUFFIXES))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not (files := [own for own in files if not own.name.startswith(".")]):
        raise InputError(f"{path} is not a run, and holds no file that ends in {', '.join(SUFFIXES)}")
    return files


def _spans_of_a_gateway(path: Path) -> list[Path]:
    folder = folder_with(path, MANIFEST)
    runs = [run for run in ([RunReader(folder)] if folder else served_runs(path)) if run.manifest.gateway]
    if not (files := [file for run in runs for file in _received(run.path)]) and runs:
        raise InputError(f"{path} has no spans; set record = true under [tracing] in the gateway's settings")
    return files


def _received(folder: Path) -> list[Path]:
    return [folder / SPANS] if (folder / SPANS).is_file() and (folder / SPANS).stat().st_size else []


def _allow_for(run: Run, result: Explanation) -> None:
    """Durations without starts show no order, so they give no formula and no questions about one."""
    result.source = "simulated" if run.manifest.source == "simulated" else result.source
    if run.timed.total():
        laid, overlapping = (counted(run.timed[key], "request") for key in ("laid", "overlapping"))
        said = "The server gave durations without starts."
        said += f" In {laid} they are taken to come in turn." * bool(run.timed["laid"])
        said += f" In {overlapping} they must overlap, and are on no path." * bool(run.timed["overlapping"])
        result.warnings.append(Notice("durations_only", f"{said} Spans, through bench --otlp-port, show the order."))
        for at, own in enumerate(result.types):
            if not run.joined or own.name.endswith("(no spans)"):
                blank = dict.fromkeys(("formula", "short_formula", "formula_fit", "formula_ms"))
                notes = ["No formula: durations alone do not show what runs side by side."]
                result.types[at] = msgspec.structs.replace(own, **blank, formula_notes=notes, questions=[])
                if run.timed["overlapping"] > run.timed["laid"]:
                    result.types[at].gains, result.types[at].budget = [], []
                    for judgement in result.targets:
                        judgement.cause = judgement.next_step = None
        result.formula = result.types[0].formula
    elif not run.joined:
        said = "No span or Server-Timing header belongs to the run's requests. Run bench with --otlp-port, or name"
        result.warnings.append(Notice("no_server_spans", f"{said} the server's exported traces beside the run."))
