"""Recompute a stored run, sweep or comparison, or read another tool's result, and write reports of it."""

import argparse

from trilemma.cli.output import say
from trilemma.cli.parser import add_config, add_options, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.errors import InputError
from trilemma.jobs.money_values import parse_pair
from trilemma.jobs.options import BY_KEY, REPORT_KEYS, keys_of
from trilemma.jobs.values import parse_path

_EXAMPLE = """\
examples:
  trilemma report RUN --html report.html
  trilemma report RUN --price-replica-hour 2.5 --price-input 0.2 --price-output 0.6 --monthly-requests 30M
  trilemma report vllm-result.json --target 'ttft.p99<2s'
  trilemma report RUN --evidence pack --include SWEEP --degradation-plan plan.md
"""
_NEEDS = {
    "evidence": ("include", "degradation_plan"),
    "billing_csv": ("billing_only", "billing_columns", "decimal", "date_order"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog, path = "trilemma report RUN [flags]", _EXAMPLE, typed(parse_path)
    about = "a folder that `bench`, `sweep` or `compare` wrote, or another tool's result; FILE#2 is its second run"
    parser.add_argument("run", type=path, metavar="RUN", help=about)
    add_config(parser, automatic=False)
    add_reports(parser, requests=True)
    group = parser.add_argument_group("a pack for a reviewer")
    about = "write the pack into this new folder (default: evidence)"
    group.add_argument("--evidence", type=path, nargs="?", const="evidence", metavar="FOLDER", help=about)
    about = "add another result, such as a sweep or a burst; may be repeated"
    group.add_argument("--include", type=path, action="append", metavar="RUN", help=about)
    group.add_argument("--degradation-plan", type=path, metavar="FILE", help="attach what the service does in overload")
    group, pair = parser.add_argument_group("a provider's bill"), typed(parse_pair)
    group.add_argument(
        "--billing-csv", type=path, metavar="FILE", help="set the run against this export of cost or usage"
    )
    group.add_argument("--billing-only", type=pair, action="append", metavar="COLUMN=VALUE", help="use only these rows")
    about = "its column for cost, start, model, input, output or another role (default: the usual names)"
    group.add_argument("--billing-columns", type=pair, action="append", metavar="ROLE=NAME", help=about)
    for option in (BY_KEY["decimal"], BY_KEY["date_order"]):
        group.add_argument(option.flag, type=typed(option.parse), metavar=option.metavar, help=option.help)
    add_options(parser, REPORT_KEYS, price_input="per million input tokens; new prices replace all the run's own")


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.restating import Restater
    from trilemma.jobs.settings import Settings, from_flags
    from trilemma.jobs.stored import open_stored
    from trilemma.records.sweeps import sweep_folder

    for needed, keys in _NEEDS.items():
        if not getattr(options, needed) and (key := next((key for key in keys if getattr(options, key)), None)):
            raise InputError(f"--{key.replace('_', '-')} needs --{needed.replace('_', '-')} too")
    flags, others = given_flags(options, REPORT_KEYS), options.include or []
    if sweep_folder(options.run) and (key := next((key for key in keys_of("bill", "fleet") if key in flags), None)):
        raise InputError(f"{BY_KEY[key].flag} prices one load, and a sweep has many; name one of the folders inside it")
    settings = Settings(from_flags(flags), options.config, say)
    outputs = outputs_of(options, settings, [options.run, options.billing_csv, options.degradation_plan, *others])
    if options.evidence:
        from trilemma.jobs import evidence

        if options.billing_csv:
            raise InputError("--billing-csv is of a whole account, and does not go into a pack; run the two apart")
        if inside := [
            own for own in outputs.paths.values() if own.resolve().is_relative_to(options.evidence.resolve())
        ]:
            raise InputError(f"{inside[0]} would change the pack; write it elsewhere")
        evidence.check_new(options.evidence, others, options.degradation_plan)
    opened = open_stored(options.run, restate := Restater(settings))
    if restate.set_aside:
        say(f"The new targets replace the stored ones, so these are not judged: {', '.join(restate.set_aside)}.")
    if options.billing_csv:
        from trilemma.jobs.billing import add_billing
        from trilemma.prices.invoice import Choices

        columns, only = dict(options.billing_columns or ()), dict(options.billing_only or ())
        add_billing(opened, options.billing_csv, Choices(columns, only, options.decimal, options.date_order))
    if options.evidence:
        digest, missing = evidence.write_pack(
            options.evidence, [options.run, *others], restate, options.degradation_plan
        )
        say(f"Wrote {options.evidence / evidence.INDEX}, which lists {len(missing)} things that the pack lacks.")
        say(f"Give the reviewer its digest by another way: {digest}")
    return deliver(opened, outputs, as_json=options.json)
