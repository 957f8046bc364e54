"""Fits a twin to runs, sweeps, summary tables and other tools' results.

`fit_sources` reads them as load levels, and `fit_twin` does the rest. The twin says what it has seen, what it assumed
and how wrong it was. Data that cannot pin one down is refused, and the error names the runs to add.

A setting that the user states beats one that the server published, which beats what the times suggest.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec.structs import asdict, replace

from trilemma import __version__
from trilemma.analysis.imported_run import imported_manifest, imported_table, load_level_row, summarize_imported
from trilemma.analysis.opening import is_trilemma_run, read_imported_runs, split_run_number
from trilemma.analysis.sample import end_window_at_first_open_reply
from trilemma.errors import InputError
from trilemma.files.tables import TableFile
from trilemma.records.manifest import EngineInfo
from trilemma.records.reading import Timeline, read_runs_as_one
from trilemma.records.storage import MANIFEST_FILE, SweepStageKind, read_sweep, sweep_folder
from trilemma.records.table import Floats
from trilemma.twin.calibration import QUEUED_RATIO, Calibration, calibrate, cross_validate, has_several_lengths
from trilemma.twin.fitted import CACHE_NOT_SHOWN, FittedTwin, HeldOut, SeenRange
from trilemma.twin.level_tables import LEVEL_TABLE_LIMITS, LevelRow, build_row_levels, read_table_levels
from trilemma.twin.levels import MAX_FAILED_SHARE, Level, TokenCounts, TrainingData, read_route_levels, read_run_levels
from trilemma.twin.settings import (
    MAX_LIMIT,
    Batching,
    FitSettings,
    SchedulerSettings,
    ServerProfile,
    Twin,
    TwinOverrides,
)
from trilemma.units import counted, format_share

_REPLAY_REQUESTS = 50_000  # in one simulation of all levels, where the levels allow
_MIN_RUN_REQUESTS = 300
_MAX_RUN_REQUESTS = 1000
_MIN_LEVELS = 4
_MAX_LEVELS = 160
_OTHER_LOAD = 2.0
_NO_MORE_WORK = 1.1
_CONTRADICTION = 1.5  # a step this many times as long, under no more work, is another server's
_POOR_ERROR = 0.25
_MAX_MEDIAN_SPEED_ERROR = 0.3
_MAX_MEDIAN_ERRORS = {"e2e.mean": 0.4, "ttft.mean": 0.6}
_MAX_REPEATED_SHARE = 0.99
_SAME_KV_SIZE = 1.05  # an engine measures its free memory at each start, and finds a little more or less
_CLEARLY_MORE = 1.2
_MIN_HIT_SHARE = 0.2  # of the tokens that repeat; with fewer hits, a cache is of no use to this traffic


def fit_sources(paths: Sequence[Path], settings: FitSettings) -> tuple[FittedTwin, list[str]]:
    """Reads measurements and fits a twin to them. Also returns notes on what was left out, or is doubtful."""
    training_data = _read_training_data(paths, settings)
    notes = [note for data in training_data for note in data.notes]
    notes += [f"{name} is left out: too many requests failed." for name in _failing_levels(training_data)]
    urls = {data.url for data in training_data if data.url and data.levels}
    if len(urls) > 1:
        notes.append(f"The runs are of {len(urls)} URLs, which are taken as one server.")
    try:
        fitted = fit_twin(training_data, settings.scheduler, one_length=settings.one_length)
    except InputError as error:
        raise InputError(" ".join([str(error).rstrip(".") + ".", *notes[:5]])) from None
    statistics = fitted.held_out.statistics if fitted.held_out else {}
    poor = [key for key, errors in statistics.items() if key.endswith(".mean") and errors.mean > _POOR_ERROR]
    if poor:
        notes.append(
            f"The held-out error of {' and '.join(poor)} is over {_POOR_ERROR:.0%}, so ranges will be wide. Add longer "
            "runs, made while nothing else uses the server, and state its limits."
        )
    return fitted, notes


def fit_twin(
    training_data: Sequence[TrainingData], stated: SchedulerSettings | None = None, *, one_length: bool = False
) -> FittedTwin:
    """Fits a twin to load levels. `stated` is what the user knows of the server's scheduler."""
    stated = stated or SchedulerSettings()
    used = [data for data in training_data if data.levels]
    all_levels = [level for data in used for level in data.levels]
    _check_one_server(used)
    _check_enough_data(training_data, all_levels, one_length=one_length)
    levels = all_levels
    if len(all_levels) > _MAX_LEVELS:
        levels = [all_levels[number * len(all_levels) // _MAX_LEVELS] for number in range(_MAX_LEVELS)]
    _check_consistent_speed(levels)
    _check_stated_limits(levels, stated)

    published = find_published_settings(used, levels)
    known = published.overrides | stated.overrides()
    if "max_kv_tokens" in known and _memory_made_the_queues(levels):
        known.setdefault("max_sequences", None)
    calibration = calibrate(levels, known)
    held_out, speed_errors = cross_validate(calibration)
    _check_explained(levels, held_out, speed_errors)

    seen = _find_seen_range(calibration)
    assumed = [_describe_replicas(data.replicas) for data in used]
    assumed += [text for data in used for text in data.assumed]
    assumed += published.notes
    assumed += _describe_unknowns(calibration.twin, seen, known)
    if len(levels) < len(all_levels):
        assumed.append(f"Of {len(all_levels):,} stages, {_MAX_LEVELS} evenly spaced ones stand for all.")
    return FittedTwin(
        trilemma_version=__version__,
        engine=_round_times(calibration.twin),
        server=_merge_profiles(used),
        seen=seen,
        held_out=held_out,
        replicas=used[0].replicas,
        sources=list(dict.fromkeys(data.source for data in used)),
        published=[name for name in published.overrides if name not in stated.overrides()],
        assumed=list(dict.fromkeys(assumed)),
    )


# Reading the sources


def _read_training_data(paths: Sequence[Path], settings: FitSettings) -> list[TrainingData]:
    sources = _list_sources(paths, settings.replicas)
    tables = [path for path in sources if _is_table(path)]
    if settings.table.only and not tables:
        raise InputError("--only picks rows of a table, and none was given")
    per_source = _REPLAY_REQUESTS // max(1, len(sources))
    per_run = max(_MIN_RUN_REQUESTS, min(_MAX_RUN_REQUESTS, per_source // 2))
    training_data = []
    gateway_runs = 0
    for path, replicas in sources.items():
        if path in tables:
            training_data.append(read_table_levels(path, settings.table, replicas, _REPLAY_REQUESTS // len(tables)))
            continue
        if not is_trilemma_run(path):
            training_data += _read_peer_results(path, replicas, per_run, per_source)
            continue
        table, manifest, folder = read_runs_as_one(path)
        is_sweep_stage = sweep_folder(folder.parent) is not None
        if is_sweep_stage:
            table = end_window_at_first_open_reply(table)
        if manifest.gateway:
            gateway_runs += 1
            training_data += read_route_levels(table, manifest, str(folder), settings.route, replicas, per_run)
            continue
        data = read_run_levels(table, manifest, str(folder), replicas, per_run, Timeline.read(folder))
        if is_sweep_stage:
            for level in data.levels:
                level.source = str(folder.parent)  # the stages of a sweep are surely of one server
        training_data.append(data)
    if settings.route and gateway_runs < len(sources):
        raise InputError("--route picks a backend in a gateway's runs, so give only those")
    return training_data


def _list_sources(paths: Sequence[Path], replicas: int | None) -> dict[Path, int]:
    """Returns each run or file once, with its replicas. A sweep stands for its usable stages."""
    by_real_path = {}
    for path in paths:
        folder = sweep_folder(path)
        if folder is None:
            by_real_path[path.resolve()] = (path, replicas or 1)
            continue
        sweep = read_sweep(folder)
        for entry in sweep.stages:
            stage = folder / entry.folder
            is_usable = entry.kind is not SweepStageKind.PROBE and not entry.void and not entry.rough
            if is_usable and (stage / MANIFEST_FILE).exists():
                by_real_path[stage.resolve()] = (stage, replicas or sweep.replicas)
    return dict(by_real_path.values())


def _is_table(path: Path) -> bool:
    file_path, _ = split_run_number(path)
    if is_trilemma_run(path) or file_path.is_dir():
        return False
    file = TableFile(file_path, LEVEL_TABLE_LIMITS)
    return file.is_converted or not file.first_chunk().startswith(("{", "["))


def _read_peer_results(path: Path, replicas: int, per_run: int, per_source: int) -> Iterator[TrainingData]:
    """Reads another tool's runs. One that has each request's times is replayed, and any other is a table's row."""
    rows = {}
    models = set()
    notes = []
    for number, (name, run) in enumerate(read_imported_runs(path).items(), 1):
        table = imported_table(run)
        manifest = imported_manifest(run, table)
        summary, view = summarize_imported(run, table, manifest, [])
        if view and view.calls.is_timed and not manifest.settings.lacks:
            yield read_run_levels(table, manifest, name, replicas, per_run)
        elif run.bias_note:
            notes.append(f"{name} is left out: {run.bias_note}.")
        elif run.varying_load:
            notes.append(f"{name} is left out: its load was {run.varying_load}, and it lacks each request's times.")
        elif not (run.rate or run.concurrency or run.mean_in_flight):
            notes.append(f"{name} is left out: it does not say what the load was.")
        else:
            rows[number] = LevelRow(*load_level_row(run, summary, table))
            models.add(run.model)
    if len(models) > 1:
        raise InputError(f"{path} holds runs of several models, and a twin is of one; pick runs, as in '{path}#1'")
    data = build_row_levels(path, rows, "run", replicas, per_source)
    data.server.model = next(iter(models), None)
    data.notes += notes
    yield data


# Refusing data that cannot pin a twin down


def _different_servers(first_source: str, label: str, first: str, second_source: str, second: str) -> InputError:
    return InputError(
        f"these are different servers, and a twin is of one: {first_source} has the {label} {first[:80]}, and "
        f"{second_source} has {second[:80]}. Fit each server's runs by themselves"
    )


def _check_one_server(used: Sequence[TrainingData]) -> None:
    first_seen: dict[str, tuple[str, str]] = {}  # each fact's value and source
    for data in used:
        facts = {name: fact.value for name, fact in data.server.executor.items()}
        facts["model"] = data.server.model or ""
        facts["API"] = "generating" if data.server.generates else "embeddings"
        for name, value in facts.items():
            if not value:
                continue
            first_value, first_source = first_seen.setdefault(name, (value, data.source))
            if value != first_value:
                raise _different_servers(first_source, name, first_value, data.source, value)


def _failing_levels(training_data: Sequence[TrainingData]) -> list[str]:
    return [f"{data.source} ({name})" for data in training_data for name in data.failing]


def _check_enough_data(training_data: Sequence[TrainingData], levels: Sequence[Level], *, one_length: bool) -> None:
    """Requires two loads, two lengths and a few levels in all, and names the runs that would add what is missing."""
    url = next((data.url for data in training_data if data.url), "URL")
    failing = _failing_levels(training_data)
    failures = f"over {MAX_FAILED_SHARE:.0%} of the requests failed in {', '.join(failing[:3])}"
    if len(failing) > 3:
        failures += f" and {len(failing) - 3} more"
    if not levels:
        cause = f"{failures}, and failures say nothing about speed" if failing else "no stage has enough requests"
        raise InputError(
            f"{cause}. Add a run that succeeds, such as: trilemma bench {url} --concurrency 1 --requests 30"
        )

    input_tokens = round(float(np.median([level.mean_input for level in levels])))
    output_tokens = round(float(np.median([level.mean_output for level in levels])))
    generates = any(data.server.generates for data in training_data) and output_tokens > 1
    loads = [level.in_flight for level in levels]
    highest_concurrency = math.ceil(max(loads)) * training_data[0].replicas

    def bench_command(concurrency: int, inputs: int = input_tokens, outputs: int = output_tokens) -> str:
        command = f"trilemma bench {url} --concurrency {concurrency} --input-tokens {inputs}"
        return f"`{command} --output-tokens {outputs}`" if generates else f"`{command}`"

    gaps = []
    commands = []
    lacks_loads = max(loads) < _OTHER_LOAD * max(1.0, min(loads))
    if lacks_loads:
        gaps.append("one load, which cannot show how requests slow each other")
        commands.append(bench_command(1 if min(loads) >= _OTHER_LOAD else max(8, 4 * highest_concurrency)))
    lacks_lengths = not one_length and not has_several_lengths(levels)
    if lacks_lengths:
        gaps.append("one length of prompt, which cannot tell the cost of a token from that of a request")
        other_input = 4 * input_tokens if input_tokens <= 1000 else input_tokens // 4
        commands += [bench_command(1, other_input), bench_command(max(8, highest_concurrency), other_input)]
    missing_levels = _MIN_LEVELS - len(levels) - len(commands)
    if missing_levels > 0:
        if not gaps:
            gaps.append(f"only {counted(len(levels), 'stage')}, and {_MIN_LEVELS} are needed to measure the error")
        commands += [bench_command(clients, outputs=2 * output_tokens) for clients in (4, 2, 16)[:missing_levels]]
    if not gaps:
        return
    message = f"the data has {', and '.join(gaps)}"
    if failing:
        message += f"; {failures}"
    message += f". Add {' and '.join(commands)}. `trilemma sweep --twin` runs all that a fit needs."
    if lacks_lengths and not lacks_loads:
        message += " For a twin of these lengths alone, add --one-length."
    raise InputError(message)


def _check_consistent_speed(levels: Sequence[Level]) -> None:
    """Refuses a level that is much slower than another source's under no more work. Within a source, it may drift."""
    work = np.array(
        [(max(1, level.in_flight), level.mean_context, level.mean_input / level.mean_output) for level in levels]
    )
    for level, level_work in zip(levels, work, strict=True):
        tpot_ms = level.measured.get("tpot.mean", math.nan)
        for position in np.flatnonzero((level_work <= _NO_MORE_WORK * work).all(axis=1)).tolist():
            other = levels[position]
            other_tpot_ms = other.measured.get("tpot.mean", math.nan)
            is_comparable = level.concurrency == 1 or (level.concurrency and other.concurrency)
            if is_comparable and other.source != level.source and tpot_ms > _CONTRADICTION * other_tpot_ms:
                raise InputError(
                    f"these look like different servers: {level.name} took {tpot_ms:.3g} ms a token, and {other.name} "
                    f"{other_tpot_ms:.3g} ms under no less work. Fit each server's runs by themselves; if it is one "
                    "server, its speed changed, so repeat both runs while nothing else uses it"
                )


def _check_stated_limits(levels: Sequence[Level], stated: SchedulerSettings) -> None:
    longest = max(level.longest_request for level in levels)
    for flag, tokens in (
        ("--max-kv-tokens", stated.max_kv_tokens),
        ("--max-context-tokens", stated.max_context_tokens),
    ):
        if tokens and tokens < longest:
            raise InputError(f"{flag} is less than a request that was served, of {longest:,} tokens; raise it")
    peak_decoding = max(level.peak_decoding for level in levels)
    if stated.max_sequences and stated.max_sequences < 0.9 * peak_decoding:
        raise InputError(
            f"--max-sequences is less than the {peak_decoding} requests that ran at once; raise it, or give --replicas"
        )
    if stated.batching is Batching.STATIC and not stated.max_sequences:
        raise InputError("--batching static needs --max-sequences too, which is the size of a batch")


def _check_explained(levels: Sequence[Level], held_out: HeldOut, speed_errors: Floats) -> None:
    """Refuses a fit that is far off for most of the held-out levels."""
    checks = [(np.abs(np.expm1(np.nan_to_num(speed_errors))), _MAX_MEDIAN_SPEED_ERROR)]
    for key, limit in _MAX_MEDIAN_ERRORS.items():
        checks.append((np.abs([stage.errors.get(key, 0.0) for stage in held_out.stages]), limit))
    for errors, limit in checks:
        if np.median(errors) <= limit:
            continue
        worst = ", ".join(
            f"{levels[position].name} by {format_share(errors[position], 2)}" for position in np.argsort(-errors)[:3]
        )
        raise InputError(
            f"no one server explains these stages: a twin of the others misses {worst}. If they are of several "
            "servers, or of several replicas, fit each by itself or give --replicas. Otherwise repeat those runs while "
            "nothing else uses the server, or add more with `trilemma sweep --twin`"
        )


# What the server published

_Value = TypeVar("_Value", bound=int)  # a limit, or whether a feature is on


@dataclass(frozen=True)
class _SchedulerFacts:
    """What one source tells of a server's scheduler, by the names of a twin's fields. None is unknown."""

    prefix_cache: bool | None = None
    max_kv_tokens: int | None = None
    block_tokens: int | None = None
    max_context_tokens: int | None = None
    max_sequences: int | None = None
    max_batch_tokens: int | None = None

    def overrides(self) -> TwinOverrides:
        """Returns the values that are known."""
        return {name: value for name, value in vars(self).items() if value is not None}


class PublishedSettings(NamedTuple):
    """The fields of a twin that its server gave, and notes on those that were not used."""

    overrides: TwinOverrides
    notes: list[str]


def find_published_settings(used: Sequence[TrainingData], levels: Sequence[Level]) -> PublishedSettings:
    """Returns the settings that the server published, and those that its counters prove."""
    notes = []

    def credible(limit: int | None, label: str, reached: int = 0, tolerance: float = _CLEARLY_MORE) -> int | None:
        """Returns a published limit, unless the runs are sure to have reached clearly more."""
        if limit is None or not 1 <= limit <= MAX_LIMIT:
            return None
        if reached > tolerance * limit:
            notes.append(
                f"The server gave its {label} as {limit:,}, and the runs reached {reached:,}, so that is "
                "not used. If the URL was a fleet, give --replicas."
            )
            return None
        return limit

    engine = _agreed_engine(used)
    longest = max(level.longest_request for level in levels)
    peak_decoding = max(level.peak_decoding for level in levels)
    # A preempted request looks as if it still held its memory.
    peak_kv_tokens = max([longest, *(level.peak_kv_tokens for level in levels if not level.was_preempted)])
    engines = engine.data_parallel or 1
    # The limit on batch tokens is each engine's, while the other limits are their sums.
    max_batch_tokens = None if engines > 1 else engine.max_batch_tokens
    published = _SchedulerFacts(
        prefix_cache=engine.prefix_caching,
        max_kv_tokens=credible(engine.kv_tokens, "KV size", peak_kv_tokens),
        block_tokens=credible(engine.block_tokens, "block size"),
        max_context_tokens=credible(engine.context_tokens, "context length", longest, tolerance=1),
        max_sequences=credible(engine.max_sequences, "limit on sequences", peak_decoding),
        max_batch_tokens=credible(max_batch_tokens, "limit on batch tokens"),
    )
    if engines > 1:
        notes.append(f"The server runs {engines:,} data-parallel engines, which the twin takes as one.")
    return PublishedSettings(_facts_from_counters(levels).overrides() | published.overrides(), notes)


def _agreed_engine(used: Sequence[TrainingData]) -> EngineInfo:
    """Returns what the runs' engines published, and raises InputError if they disagree."""

    def agreed(read: Callable[[EngineInfo], _Value | None], label: str, tolerance: float = 1) -> _Value | None:
        sources = {read(data.engine): data.source for data in used if data.engine}
        values = [value for value in sources if value is not None]
        if not values:
            return None
        low = min(values)
        high = max(values)
        if high > tolerance * low:
            raise _different_servers(sources[low], label, _format_setting(low), sources[high], _format_setting(high))
        return low

    return EngineInfo(
        prefix_caching=agreed(lambda engine: engine.prefix_caching, "prefix caching"),
        kv_tokens=agreed(lambda engine: engine.kv_tokens, "KV size", _SAME_KV_SIZE),
        block_tokens=agreed(lambda engine: engine.block_tokens, "block size"),
        context_tokens=agreed(lambda engine: engine.context_tokens, "context length"),
        max_sequences=agreed(lambda engine: engine.max_sequences, "limit on sequences"),
        max_batch_tokens=agreed(lambda engine: engine.max_batch_tokens, "limit on batch tokens"),
        data_parallel=agreed(lambda engine: engine.data_parallel, "number of data-parallel engines"),
    )


def _format_setting(value: int | bool) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:,}"


def _facts_from_counters(levels: Sequence[Level]) -> _SchedulerFacts:
    """Returns what the counters prove: hits tell whether there is a prefix cache, and preemptions the KV size."""
    hit_tokens = 0.0
    repeated_tokens = 0.0
    for level in levels:
        if level.cached_tokens is None:
            continue
        level_hits = level.cached_tokens.sum()
        if level.shares_prefixes and level.shared_tokens is not None:
            hit_tokens += level_hits
            repeated_tokens += level.shared_tokens.sum()
        elif level_hits > _MIN_HIT_SHARE * level.input_tokens.sum():  # whole prompts were sent again
            hit_tokens += level_hits
            repeated_tokens += level_hits
    prefix_cache = None
    if repeated_tokens:
        prefix_cache = bool(hit_tokens > _MIN_HIT_SHARE * repeated_tokens)

    full_levels = [level for level in levels if level.was_preempted and level.shared_tokens is None]
    kv_sizes = [level.peak_kv_tokens for level in full_levels if level.peak_kv_tokens]
    max_kv_tokens = None
    if kv_sizes:
        max_kv_tokens = max(min(kv_sizes), *(level.longest_request for level in levels))
    return _SchedulerFacts(prefix_cache=prefix_cache, max_kv_tokens=max_kv_tokens)


def _memory_made_the_queues(levels: Sequence[Level]) -> bool:
    """Returns whether the server preempted in each of the fullest levels, so that they show no limit on sequences."""
    peak_decoding = max(level.peak_decoding for level in levels)
    fullest = [level for level in levels if level.peak_decoding >= 0.9 * peak_decoding]
    return peak_decoding > 0 and all(level.was_preempted for level in fullest)


# Describing the twin


def fit_token_counting(profile: ServerProfile, token_counts: Sequence[TokenCounts]) -> ServerProfile:
    """Returns the profile with the way in which the server's token counts follow from the requested ones."""
    known = [counts for counts in token_counts if counts.requested_input]
    if not known:
        return profile
    requested, output_limits, input_tokens, output_tokens, estimated = np.array(known).T
    is_text = estimated > 0
    token_ratio = 1.0
    template_tokens = 0.0
    if not is_text.all():
        token_ratio, template_tokens = _fit_line(requested[~is_text], input_tokens[~is_text])
    text_ratio = None
    if is_text.any():
        text_tokens = (input_tokens[is_text] - template_tokens).sum()
        text_ratio = round(float(np.clip(text_tokens / requested[is_text].sum(), 0.01, 100)), 4)
    output_share = float(output_tokens.sum() / output_limits.sum()) if output_limits.all() else 1.0
    return replace(
        profile,
        token_ratio=round(token_ratio, 4),
        text_ratio=text_ratio,
        template_tokens=round(template_tokens, 1) or 0.0,  # not -0.0
        output_share=math.ceil(output_share * 100) / 100,
    )


def _fit_line(requested: Floats, input_tokens: Floats) -> tuple[float, float]:
    """Returns the server's tokens per requested token, and those that it adds. If that is implausible, it adds none."""
    ratio = 1.0
    added_tokens = float((input_tokens - requested).mean())
    if requested.max() > 1.5 * requested.min():
        ratio, added_tokens = np.polyfit(requested, input_tokens, 1).tolist()
    if not 0.2 < ratio < 5 or added_tokens < -2:
        return float(np.clip(input_tokens.sum() / requested.sum(), 0.01, 100)), 0.0
    return ratio, added_tokens


def _merge_profiles(used: Sequence[TrainingData]) -> ServerProfile:
    profile = replace(
        used[0].server,
        model=next((data.server.model for data in used if data.server.model), None),
        simulated=any(data.server.simulated for data in used),
        streams=any(data.server.streams for data in used),
    )
    return fit_token_counting(profile, [counts for data in used for counts in data.token_counts])


def _find_seen_range(calibration: Calibration) -> SeenRange:
    twin, equations, _ = calibration
    levels = equations.levels
    batch_sizes = np.fmin(equations.batch_sizes(twin, equations.measured), equations.clients)
    seen = SeenRange(
        input_tokens=_common_range([level.input_tokens for level in levels]),
        output_tokens=_common_range([level.output_tokens for level in levels]),
        sequences=round(float(batch_sizes.max()), 1),
        kv_tokens=round(float((batch_sizes * equations.context_tokens).max())),
        saturation=bool((equations.wait_ratios(twin, equations.measured) > QUEUED_RATIO).any()),
        prefix_sharing=any(level.shares_prefixes for level in levels),
    )
    if not has_several_lengths(levels):
        typical_input = float(np.median(equations.input_tokens).round())
        typical_output = float(np.median(equations.output_tokens).round())
        seen.only_lengths = (typical_input, typical_output)
    if all(level.shares_prefixes for level in levels):
        seen.always_repeated = round(min(_MAX_REPEATED_SHARE, max(level.repeated_share for level in levels)), 2)
    return seen


def _common_range(lengths_by_level: Sequence[Floats]) -> tuple[float, float]:
    """Returns the lowest 5th percentile and the highest 95th of any level."""
    lows, highs = np.array([np.quantile(lengths, (0.05, 0.95)) for lengths in lengths_by_level]).T
    return round(float(lows.min())), round(float(highs.max()))


def _describe_replicas(replicas: int) -> str:
    if replicas == 1:
        return "One replica served the load. If the URL was a fleet, give --replicas."
    return f"{counted(replicas, 'replica')} served the load in equal shares, and the twin is one of them."


def _describe_unknowns(twin: Twin, seen: SeenRange, known: TwinOverrides) -> Iterator[str]:
    if twin.max_sequences is None:
        yield f"No limit on sequences showed up to {seen.sequences:,.0f}, so the limit is unknown (--max-sequences)."
    if twin.max_kv_tokens is None:
        yield (
            f"The KV cache showed no limit up to {seen.kv_tokens:,.0f} tokens, so its size is unknown "
            "(--max-kv-tokens)."
        )
    if twin.max_context_tokens is None:
        yield "The context length is unknown (--max-context-tokens)."
    if "max_batch_tokens" not in known:
        yield (
            f"The batch limit is taken to be {twin.max_batch_tokens:,} tokens, because a load test can hardly "
            "measure it (--max-batch-tokens)."
        )
    if twin.prefix_cache is None and seen.prefix_sharing:
        yield "The stages' times do not show whether there is a prefix cache, so that is unknown (--prefix-cache)."
    elif twin.prefix_cache is None:
        yield CACHE_NOT_SHOWN
    if seen.only_lengths:
        yield "All stages had the same lengths, so the twin predicts no others."


def _round_times(twin: Twin) -> Twin:
    """Returns the twin with five significant digits in each time."""
    times = {name: float(f"{value:.5g}") for name, value in asdict(twin).items() if isinstance(value, float)}
    return replace(twin, **times)
