"""Train the choice between a small and a large model on your results, and show quality against cost."""

import argparse
from pathlib import Path
from typing import Any

from trilemma.cli.output import print_document
from trilemma.cli.parser import add_json, typed
from trilemma.errors import InputError
from trilemma.jobs.options import BY_KEY
from trilemma.jobs.outputs import FORMS, Outputs
from trilemma.jobs.values import parse_name, parse_path
from trilemma.pipeline.models.names import EMBEDDER, parse_model_name
from trilemma.units import parse_share, parse_usd

_EXAMPLE = """\
examples:
  trilemma router results.csv --keep-quality 95% --small-cost 0.0002 --large-cost 0.004 --html router.html
  trilemma router golden.jsonl --small-run runs/small --large-run runs/large
"""
_OF_EACH_MODEL = (
    ("column", parse_name, "NAME", "the column of the {0} model's score"),
    ("run", parse_path, "RUN", "a run of `bench --golden RESULTS` on the {0} model"),
    ("cost", parse_usd, "USD", "of one request (default: the column {0}_cost, or the run's)"),
    ("price", parse_usd, "USD", "of a million tokens, for the column {0}_tokens"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog, path = "trilemma router RESULTS [flags]", _EXAMPLE, typed(parse_path)
    about = "CSV or JSON Lines, with the columns prompt, small and large"
    parser.add_argument("results", type=path, metavar="RESULTS", help=about)
    parser.add_argument("--out", type=path, default=Path("router.json"), metavar="FILE", help="(default: %(default)s)")
    parser.add_argument("--html", type=path, metavar="FILE", help=FORMS["html"])
    goal, share = parser.add_mutually_exclusive_group(), typed(parse_share)
    about = "send this share of questions to the large model (default: 50%%)"
    goal.add_argument("--large-share", type=share, default=0.5, metavar="SHARE", help=about)
    about = "or send as few as keep this share of its quality"
    goal.add_argument("--keep-quality", type=share, metavar="SHARE", help=about)
    about = "hold out whole groups, such as subjects, to see how it does on new ones"
    parser.add_argument("--group-column", type=typed(parse_name), metavar="COLUMN", help=about)
    about = "(default: %(default)s)"
    parser.add_argument("--embedder", type=typed(parse_model_name), default=EMBEDDER, metavar="MODEL", help=about)
    parser.add_argument("--prompt-column", type=typed(parse_name), metavar="NAME", help="if it is not called prompt")
    about = "point or comma, if a table's numbers could have either"
    parser.add_argument("--decimal", type=typed(BY_KEY["decimal"].option.type.parse), metavar="MARK", help=about)
    add_json(parser)
    for side in ("small", "large"):
        group = parser.add_argument_group(f"the {side} model")
        for what, parse, metavar, about in _OF_EACH_MODEL:
            group.add_argument(f"--{side}-{what}", type=typed(parse), metavar=metavar, help=about.format(side))


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.learning import check_replaceable
    from trilemma.jobs.router import Goal, Job, train_router, write_page
    from trilemma.jobs.router_results import Pricing, read_results
    from trilemma.jobs.router_runs import results_of_runs
    from trilemma.pipeline.routing.stored import read_router
    from trilemma.report.router import router_view
    from trilemma.report.tally import Tally

    check_replaceable(options.out, read_router, "router")
    Outputs({"html": options.html}, [options.results, options.out])
    runs, pricing = _both(options, "run"), Pricing(_both(options, "cost"), _both(options, "price"))
    if pricing.prices and (pricing.costs or runs):
        raise InputError(f"--small-price cannot be used with --small-{'run' if runs else 'cost'}; leave one pair out")
    columns = {role: getattr(options, f"{role}_column") for role in ("prompt", "small", "large")}
    columns["group"] = options.group_column
    if runs:
        results = results_of_runs(options.results, runs, columns, pricing)
    else:
        results = read_results(options.results, columns, pricing, options.decimal)
    goal = Goal(options.large_share, options.keep_quality)
    with Tally() as tally:
        found = train_router(
            Job(options.results, options.out, options.embedder, goal, options.group_column), results, tally
        )
    if options.html:
        write_page(found, options.html)
    return print_document(found, lambda: router_view(found), as_json=options.json)


def _both(options: argparse.Namespace, what: str) -> tuple[Any, Any] | None:
    small, large = (getattr(options, f"{side}_{what}") for side in ("small", "large"))
    if (small is None) != (large is None):
        raise InputError(f"--small-{what} and --large-{what} go together; give both, or neither")
    return None if small is None else (small, large)
