"""The scoreboard's account of where time and resources went, and of the conditions."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from trilemma.judge.readings import Consumption, Level, Resources, ServerView
from trilemma.judge.summary import Summary
from trilemma.records.disclosure import NOT_DISCLOSED
from trilemma.records.manifest import Fact
from trilemma.report.columns import Grid, Piece, heading, table
from trilemma.text import printable
from trilemma.units import counted, format_bytes, format_ms, format_number, format_share

_PARTS = {
    "held": "Held back",
    "connect": "Connect",
    "tls": "TLS",
    "network": "Network round trip",
    "queue": "Server's queue",
    "load": "Loading the model",
    "prefill": "Prefill",
    "decode": "Decode",
    "server_other": "Server, not split",
    "unattributed": "Unattributed",
}
_TOLD_BY = {"server": "from the server", "machine": "from this machine", "user": "as stated"}
_CONSUMED = {
    "cpu_s": ("CPU time", "s"),
    "gpu_s": ("GPU time", "s"),
    "gpu_energy_j": ("GPU energy", "J"),
    "cpu_energy_j": ("CPU energy", "J"),
}


def time_split(summary: Summary) -> list[Piece]:
    breakdown, rows = summary.breakdown, list[list[Text | str]]()
    for name, label in _PARTS.items():
        part = breakdown.parts[name]
        if part.mean_ms or (part.mean_ms is not None and name != "held"):
            times = [format_ms(ms or 0.0) for ms in (part.mean_ms, part.p50_ms, part.p99_ms)]
            rows.append([label, f"{part.share or 0:.1%}", *times, f"{part.requests:,}"])
    if len(rows) < 2:
        return []
    notes = [] if breakdown.dns_ms is None else [f"DNS took {format_ms(breakdown.dns_ms, 2)}, once, before the run."]
    if breakdown.implausible:
        notes.append(f"For {counted(breakdown.implausible, 'request')} the server claimed more time than had passed.")
    elif "url" in summary.settings and not any(breakdown.parts[name].requests for name in ("prefill", "server_other")):
        notes.append(
            "The server's replies name no queue, prefill or decode time. `trilemma explain` reads other timings."
        )
    return [
        *table(("Time of a request", "Share", "Mean", "p50", "p99", "Requests"), rows),
        *[Text(" ".join(notes), "dim")] * bool(notes),
    ]


def server_facts(server: ServerView) -> Iterator[tuple[str, str]]:
    levels = [
        f"{name} {_level(level)}"
        for name, level in (("running", server.running), ("waiting", server.waiting))
        if level.max is not None
    ]
    if server.kv_use.max is not None:
        levels.append(f"KV cache up to {format_share(server.kv_use.max, 2)} full")
    times = [
        f"{step} {format_ms(time.mean_ms)} on average"
        if time.mean_ms is not None
        else f"{step} {format_number(time.total_s)} s in all"
        for step, time in server.time.items()
        if time.total_s is not None
    ]
    times += [] if server.cache_hit_share is None else [f"{format_share(server.cache_hit_share, 2)} cache hits"]
    times += [counted(server.preemptions, "preemption")] if server.preemptions else []
    lines = ["; ".join(parts) for parts in (levels, times) if parts] or ["none could be read in the window"]
    yield from zip(("Its metrics", ""), lines, strict=False)


def _level(level: Level) -> str:
    return f"{format_number(level.mean or 0.0, 2)} on average, up to {level.max:g}"


def resource_facts(resources: Resources) -> Iterator[tuple[str, str]]:
    memories = (("resident", resources.memory_bytes.max), ("of GPU memory", resources.gpu_memory_bytes.max))
    peaks = [f"up to {format_bytes(peak)} {what}" for what, peak in memories if peak is not None]
    yield "Process", ", ".join([resources.process or "not named", *peaks])
    for name, (label, unit) in _CONSUMED.items():
        yield label, _consumption(getattr(resources, name), unit)


def _consumption(used: Consumption, unit: str) -> str:
    if used.total is None:
        return f"absent: {used.absent}"
    each = (
        (used.total, "in all"),
        (used.per_request, "a request"),
        (used.per_token, "a token"),
        (used.per_output_token, "an output token"),
    )
    return ", ".join(
        f"{format_ms(value * 1000) if unit == 's' else f'{format_number(value)} {unit}'} {what}"
        for value, what in each
        if value is not None
    )


def disclosure(summary: Summary) -> list[Piece]:
    return [heading("Disclosure"), *facts_table(summary.disclosure, indent="  ")]


def facts_table(facts: Mapping[str, Fact], indent: str = "") -> list[Piece]:
    rows = [
        [
            Text(indent + name.replace("_", " ").replace("warmup", "warm-up").capitalize().replace("Kv ", "KV ")),
            Text.assemble(
                (printable(fact.value), "yellow" if fact == NOT_DISCLOSED else ""),
                (f"  ({_TOLD_BY[fact.source]})" if fact.source in _TOLD_BY else "", "dim"),
            ),
        ]
        for name, fact in facts.items()
    ]
    return [Grid(rows, labelled=True)] if rows else []
