"""A sizing for the terminal, the answer first."""

from collections.abc import Iterator

from rich.text import Text

from trilemma.plan.mix import Flow
from trilemma.plan.size_result import ManagedPart, Replicas, Size
from trilemma.plan.sizing import Minimum
from trilemma.report.columns import Piece, heading, labelled, listed, paragraphs, table
from trilemma.report.deployment import deployment_blocks
from trilemma.report.scoreboard import next_steps, target_table
from trilemma.report.traffic_tables import STYLES
from trilemma.report.twin import SIMULATED
from trilemma.text import printable
from trilemma.units import counted, format_number, format_usd


def size_board(size: Size) -> list[Piece]:
    word = Text(f"{size.verdict.upper()}  ", STYLES[size.verdict]) if size.verdict else Text()
    top, judged = [Text.assemble(word, heading(printable(size_sentence(size)))), *[SIMULATED] * bool(size.replicas)], []
    if targets := [*size.targets, *size.others]:
        count = counted(size.prediction.fleet.replicas, "replica") if size.prediction else None
        count = count and ("this plan" if size.replicas and size.replicas.pools else count)
        judged = target_table(targets, f"With {count}" if count else "Computed", "Range")
    deployed = deployment_blocks(size.prediction) if size.prediction else ()
    return paragraphs([top, _facts(size), judged, next_steps(targets), *deployed, _segments(size), *size_lists(size)])


def size_tables(size: Size) -> list[Piece]:
    return [*_facts(size), *_segments(size)]


def size_lists(size: Size) -> list[list[Piece]]:
    open_points = [f"{topic.replace('_', ' ').capitalize()}: {text}" for topic, text in size.unconfirmed.items()]
    return [listed("Assumed", size.assumed), listed("Still unconfirmed", open_points)]


def _facts(size: Size) -> list[Piece]:
    return labelled([*(_of_a_fleet(size, size.replicas) if size.replicas else _of_a_quota(size)), *_bill(size)])


def size_sentence(size: Size) -> str:
    replicas = size.replicas
    if replicas and replicas.needed is None:
        names = ", ".join(dict.fromkeys(own.target for own in size.out_of_reach)) or "this load within --timeout"
        text = f"no number of replicas {'meets' if size.out_of_reach else 'serves'} {names}"
        text += ", as the twin has it; its error leaves that open" * (size.exit_code == 3)
    elif replicas and replicas.pools:
        text = f"{counted(replicas.needed or 0, 'replica')} needed at all times{_where(replicas)}"
    elif replicas:
        text = f"{counted(replicas.needed or 0, 'replica')} needed; {replicas.binds} binds"
    elif size.units:
        text = f"{counted(size.units.needed, 'provisioned unit')} needed"
    else:
        text = f"a quota of {size.quota.tokens_per_min if size.quota else 0:,} tokens a minute is needed"
    return text


def _where(replicas: Replicas) -> str:
    return f", in each of {', '.join(replicas.pools)}" * (len(replicas.pools) > 1)


def _flow(flow: Flow) -> str:
    requests, given, made = map(
        format_number, (flow.requests_per_min, flow.input_tokens_per_min, flow.output_tokens_per_min)
    )
    return f"{requests} requests/min, with {given} tokens in and {made} out"


def _of_a_fleet(size: Size, replicas: Replicas) -> Iterator[tuple[str, str]]:
    if size.load:
        yield "Load", _flow(size.load)
    if size.replica:
        yield "One replica", f"{_flow(size.replica)}, at saturation"
    most = replicas.throughput_high or replicas.throughput
    fewest = counted(replicas.throughput, "replica") + f" (up to {most:,} with the twin's error)" * (
        most > replicas.throughput
    )
    if replicas.pools and replicas.throughput <= 1:
        fewest += "; the targets decide what else the peak needs"
    yield "For throughput", fewest if size.load else "a closed loop asks for no rate"
    by = f", set by {replicas.binding_target}" * bool(replicas.binding_target)
    if replicas.latency is not None and replicas.pools:
        yield "For the targets", f"{counted(replicas.latency, 'replica')}, as the twin has it{by}"
    elif replicas.latency is not None:
        high = "or more" if replicas.latency_high is None else f"to {replicas.latency_high:,}"
        yield (
            "For latency",
            f"{counted(replicas.latency, 'replica')} ({replicas.latency_low} {high} with the twin's error){by}",
        )
    if replicas.needed is not None:
        bare = replicas.needed - (replicas.headroom or 0) - replicas.spares
        yield (
            "Needed",
            f"{replicas.needed:,} = {bare:,} + {replicas.headroom:,} of headroom + {replicas.spares:,} spare",
        )


def _of_a_quota(size: Size) -> Iterator[tuple[str, str]]:
    if size.load:
        yield "Load", _flow(size.load)
    if quota := size.quota:
        sides = f"{quota.input_tokens_per_min:,} in, {quota.output_tokens_per_min:,} out"
        tokens = f"{quota.tokens_per_min:,} tokens/min ({sides})"
        yield "Quota", f"{quota.requests_per_min:,} requests/min and {tokens}, with headroom"
    if units := size.units:
        weighted = f"{format_number(units.weighted_tokens_per_min)} weighted tokens/min"
        yield "Units", f"{units.exact:,.2f} for {weighted}; {units.needed:,} with headroom, as they are sold"


def _bill(size: Size) -> Iterator[tuple[str, str]]:
    bill = size.cost_usd
    if bill.month is not None:
        each = "" if bill.per_request is None else f", {format_usd(bill.per_request)} a request"
        yield "Cost", f"{format_usd(bill.month)} a month{each}"
    if bill.month_by_token not in (None, bill.month):
        yield "By the token", f"{format_usd(bill.month_by_token or 0)} a month"


def _segments(size: Size) -> list[Piece]:
    def cells(part: Minimum | ManagedPart) -> list[str]:
        rate = format_number(part.load.requests_per_min) if part.load else ""
        if isinstance(part, ManagedPart):
            return [
                rate,
                f"{part.quota.tokens_per_min:,}",
                f"{part.units.exact:,.2f}" if part.units else "",
                "",
                "",
                "",
            ]
        latency = "out of reach" if part.binds is None else str(part.latency or "")
        return [rate, "", "", str(part.throughput), latency, part.binds or ""]

    names = ["Segment, alone", "Requests/min", "Quota, tokens/min", "Units", "For throughput", "For latency", "Binds"]
    return (
        table(names, [[printable(name), *cells(part)] for name, part in size.segments.items()]) if size.segments else []
    )
