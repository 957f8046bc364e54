"""The flags that write a result to files, and the way every result is given out."""

import argparse
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING

from trilemma.cli.output import print_result, say
from trilemma.cli.parser import add_json, typed
from trilemma.errors import InputError
from trilemma.jobs.options import keys_of
from trilemma.jobs.outputs import AUTOSCALERS, FORMS, WORKLOAD, Outputs
from trilemma.jobs.values import parse_path

if TYPE_CHECKING:
    from trilemma.jobs.opened import Opened
    from trilemma.jobs.settings import Settings
    from trilemma.jobs.views import Result


def add_reports(parser: argparse.ArgumentParser, *, requests: bool = False, more: Mapping[str, str] = {}) -> None:
    add_json(parser)
    group = parser.add_argument_group("reports")
    for form, about in (FORMS | dict(more)).items():
        if requests or form != "requests_csv":
            group.add_argument(f"--{form.replace('_', '-')}", type=typed(parse_path), metavar="FILE", help=about)


def outputs_of(options: object, settings: "Settings", inputs: Iterable[object] = ()) -> Outputs:
    named = [own[key] for own in (settings, *settings.segments) for key in ("prompts", "trace", "ca")]
    paths = {form: getattr(options, form, None) for form in FORMS | AUTOSCALERS | WORKLOAD}
    outputs = Outputs(paths, [*inputs, *named, getattr(options, "out", None)])
    if not outputs.autoscaler_flag and (key := next(filter(settings.has_own, keys_of("export")), None)):
        raise InputError(f"{settings.place(key)} needs --hpa, --keda or --ray-serve too")
    return outputs


def deliver(opened: "Opened[Result]", outputs: Outputs, *, as_json: bool, said: Container[str] = ()) -> int:
    """Gives the exit code. A terminal gets the result even if a file then cannot be written."""
    flag = outputs.autoscaler_flag
    if as_json:
        outputs.write(opened)
    exit_code = print_result(opened.result, as_json=as_json, said=said)
    if not as_json:
        outputs.write(opened)
    for form, path in outputs.paths.items():
        say(f"Wrote {path}." + " Its comments say what it needs, and what it leaves out." * (form in AUTOSCALERS))
    if flag and not opened.policy:
        say(f"No plan was found that has replicas and meets the targets, so {flag} wrote nothing.")
    return exit_code
