"""Compare runs, or endpoints and request variants live. Each is set against the first."""

import argparse
from typing import TYPE_CHECKING

from trilemma.cli.output import print_json, say, writing_result
from trilemma.cli.parser import add_config, add_options, config_of, given_flags, typed
from trilemma.cli.reports import add_reports, deliver, outputs_of
from trilemma.cli.signals import on_stop_signal
from trilemma.errors import InputError
from trilemma.jobs.options import BY_KEY, COMPARE_KEYS, REPRICING_KEYS
from trilemma.jobs.values import parse_path

if TYPE_CHECKING:
    from trilemma.jobs.settings import Settings

_EXAMPLE = """\
examples:
  trilemma compare runs/before runs/after
  trilemma compare http://localhost:8000 http://localhost:8001 --rate 20 --duration 2m
  trilemma compare http://localhost:8000 --variant 'large model=70b' --variant 'small model=8b' --golden golden.jsonl

It exits with 1 only for a regression that is both significant and past --least-change.
Stored runs allow for --drift in the server's speed, so compare live to see a change of under about 15%.
They take the flags under compare, and new prices. The others are for a live comparison.
"""
_OF_STORED_RUNS = ("least_change", "drift", "compared", "targets", *REPRICING_KEYS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "trilemma compare (RUN RUN... | URL URL... | [URL] --variant ...) [flags]", _EXAMPLE
    parser.add_argument("sides", nargs="*", metavar="RUN", help="a run's folder, another tool's result, or a URL")
    about = "a new folder for a live comparison (default: runs/DATE_TIME)"
    parser.add_argument("--out", type=typed(parse_path), metavar="FOLDER", help=about)
    add_config(parser)
    parser.add_argument("--dry-run", action="store_true", help="show each variant's requests and price; send nothing")
    add_reports(parser)
    add_options(
        parser,
        sorted(COMPARE_KEYS, key=lambda key: BY_KEY[key].section not in ("compare", "variants")),
        targets="its figure is compared too; the limit is not judged",
        duration="measure each variant for this long in all (default: 60s)",
        requests="or this many requests of each",
        warmup="load before each block (default: 2s)",
        max_spend="stop before the whole comparison costs more than this",
    )


def run(options: argparse.Namespace) -> int:
    from trilemma.jobs.settings import Settings, from_flags

    flags, urls = given_flags(options), [side for side in options.sides if _is_url(side)]
    if urls and len(urls) < len(options.sides):
        raise InputError("compare runs with runs, or URLs with URLs; `trilemma bench` makes a run of a URL")
    if urls or not options.sides:
        given = from_flags(flags | ({"url": urls[:1]} if urls else {}))
        return _live(options, Settings(given, config_of(options), say), urls)
    from trilemma.jobs.compare import compare_stored
    from trilemma.jobs.opened import Opened

    idle = [BY_KEY[key].flag for key in flags if key not in _OF_STORED_RUNS]
    if idle := idle + ["--out"] * bool(options.out) + ["--dry-run"] * options.dry_run:
        raise InputError(f"{idle[0]} is for a live comparison, whose URLs start with http:// or https://")
    settings, paths = Settings(from_flags(flags), options.config, say), list(map(parse_path, options.sides))
    outputs = outputs_of(options, settings, paths)
    return deliver(Opened(compare_stored(paths, settings)), outputs, as_json=options.json)


def _is_url(side: str) -> bool:
    return "://" in side


def _live(options: argparse.Namespace, settings: "Settings", urls: list[str]) -> int:
    from trilemma.jobs.compare import recompute_comparison
    from trilemma.jobs.interleaving import Interleaving, variants_of
    from trilemma.jobs.opened import Opened
    from trilemma.jobs.restating import Restater

    variants, outputs = variants_of(settings, urls, say), outputs_of(options, settings)
    if options.dry_run:
        return _dry_run(variants, as_json=options.json)
    comparison = Interleaving(variants, options.out, say)
    say(comparison.outline)
    with on_stop_signal(comparison.interrupt):
        comparison.run(say)
    return deliver(Opened(recompute_comparison(comparison.folder, Restater())), outputs, as_json=options.json)


def _dry_run(variants: dict[str, "Settings"], *, as_json: bool) -> int:
    from trilemma.jobs.interleaving import forecast_of
    from trilemma.report.columns import heading, paragraphs, show
    from trilemma.report.dry_run import dry_run

    plans = {name: forecast_of(settings, say) for name, settings in variants.items()}
    if as_json:
        print_json({"dry_run": True, "variants": plans})
    else:
        with writing_result():
            show(paragraphs([heading(f"Variant {name}"), *dry_run(plan)] for name, plan in plans.items()))
    return 0
