"""Build a twin of one replica from runs, sweeps, a summary table or other tools' results."""

import argparse
from pathlib import Path

import msgspec

from trilemma.cli.engine_flags import SCHEDULER, add_engine_flags, given_engine
from trilemma.cli.output import print_json, say, writing_result
from trilemma.cli.parser import add_json, typed
from trilemma.config.values import parse_pair
from trilemma.jobs.options import BY_KEY
from trilemma.jobs.values import one_of, parse_path


def _parse_columns(text: str) -> dict[str, str]:
    from trilemma.plan.level_columns import parse_columns

    return parse_columns(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, path = "trilemma fit (RUN | TABLE.csv)... [flags]", typed(parse_path)
    about = "a run's or a sweep's folder, a table, or another tool's result"
    parser.add_argument("sources", nargs="+", type=path, metavar="RUN", help=about)
    parser.add_argument("--out", type=path, default=Path("twin.json"), metavar="FILE", help="(default: %(default)s)")
    about = "the replicas that shared the measured load (default: a sweep's own, else 1)"
    parser.add_argument("--replicas", type=typed(BY_KEY["replicas"].option.type.parse), metavar="N", help=about)
    about = "use only these rows of a table; may be repeated"
    parser.add_argument("--only", type=typed(parse_pair), action="append", metavar="COLUMN=VALUE", help=about)
    about = "of a gateway's runs, the pool, back end or route to fit"
    parser.add_argument("--route", metavar="NAME", help=about)
    about = "point or comma, if a table's numbers could have either"
    parser.add_argument("--decimal", type=typed(BY_KEY["decimal"].option.type.parse), metavar="MARK", help=about)
    about = "a table's names for our columns, as in input_mean=prompt,ttft_mean_ms=first"
    parser.add_argument("--columns", type=typed(_parse_columns), metavar="OURS=NAME,...", help=about)
    about = "s, ms or us, for a table's latencies whose names have no unit"
    parser.add_argument("--time-unit", type=typed(one_of("s", "ms", "us")), metavar="UNIT", help=about)
    parser.add_argument(
        "--one-length", action="store_true", help="accept one length, for a twin that predicts no other"
    )
    add_json(parser)
    add_engine_flags(parser, "what you know of the server (default: found from the data)", SCHEDULER, defaults=False)


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.fit import fit_sources
    from trilemma.plan.level_columns import TableLayout
    from trilemma.report.columns import show
    from trilemma.report.prediction import build_twin_document
    from trilemma.twin.fitted import check_replaceable, write_twin

    check_replaceable(options.out)
    fitted, notes = fit_sources(
        options.sources,
        given_engine(options),
        replicas=options.replicas,
        only=dict(options.only or ()),
        decimal=options.decimal,
        one_length=options.one_length,
        route=options.route,
        layout=TableLayout(options.columns or {}, options.time_unit),
    )
    write_twin(options.out, fitted)
    if options.json:
        warnings = [{"code": "fit_note", "message": note} for note in notes]
        print_json(
            {"twin_file": str(options.out), **msgspec.structs.asdict(fitted), "warnings": warnings, "exit_code": 0}
        )
    else:
        with writing_result():
            show(build_twin_document(fitted, str(options.out)))
    for note in notes:
        say(f"warning: {note}")
    return 0
