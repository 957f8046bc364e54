"""Find where a pipeline's time and money go, from its traces, and what would help."""

import argparse

from trilemma.cli.output import say
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.errors import InputError
from trilemma.explain.asks import Change, with_its_metric
from trilemma.jobs.options import EXPLAIN_KEYS
from trilemma.jobs.outputs import WORKLOAD
from trilemma.jobs.values import parse_path

_EXAMPLE = """\
examples:
  trilemma explain traces.jsonl --html explain.html
  trilemma explain traces.jsonl --what-if rerank=0.5x --what-if guardrail=beside:retrieve --target 'rerank.p95<80ms'
  trilemma explain --formula 'a + max(b, c)' --stage a=20ms --stage b=10ms..90ms --stage c=p50:30ms,p99:200ms
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog, path = "trilemma explain [FILE...] [flags]", _EXAMPLE, typed(parse_path)
    about = "OTLP, Jaeger, Tempo or Langfuse exports, folders of them, or a run of `bench`"
    parser.add_argument("files", nargs="*", type=path, metavar="FILE", help=about)
    about = "replay the traces with a stage changed: 0.5x, 20ms, removed, cached:40%% or beside:OTHER; may be repeated"
    parser.add_argument(
        "--what-if", dest="changes", type=typed(Change.parse), action="append", metavar="STAGE=HOW", help=about
    )
    add_config(parser)
    add_reports(parser, more=WORKLOAD)
    add_options(
        parser,
        EXPLAIN_KEYS,
        targets="a limit such as 'e2e.p99<3s', or 'rerank.p95<80ms' for a stage; may be repeated",
        seed="fixes the draws for a typed formula",
        price_input="per million input tokens, for every model (default: as the spans state, or their provider lists)",
        price_provider="use this provider's list prices for calls that state no cost",
    )


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.explain import explain_files, explain_formula
    from trilemma.jobs.settings import Settings, from_flags

    if options.files and (options.formula or options.stage):
        raise InputError("--formula and --stage take the place of traces; leave out the files, or those flags")
    for name in ("workload", "group_by", "price_input", "price_output"):
        if getattr(options, name) is not None and not options.files:
            raise InputError(f"--{name.replace('_', '-')} needs traces")
    options.targets = options.targets and [with_its_metric(own) for own in options.targets]
    settings = Settings(from_flags(given_flags(options)), config_of(options), say)
    outputs, changes = outputs_of(options, settings, options.files), options.changes or []
    if options.files:
        opened = explain_files(options.files, settings, changes, say, workload=bool(options.workload))
    else:
        opened = explain_formula(settings, changes, say)
    return deliver(opened, outputs, as_json=options.json)
