"""From a plan to its workers: processes that call a server, or a thread that calls a function."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trilemma.errors import InputError, needs_extra
from trilemma.jobs.plan import Plan
from trilemma.load.conductor import Staffing
from trilemma.load.messages import Setup

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from trilemma.load.remote import Remote

Measured = tuple[Callable[..., Any], "AbstractEventLoop"]  # a function, and the loop for what it awaits


def staffing_for(plan: Plan, salt: str, function: Measured | None) -> tuple[Staffing, dict[str, str]]:
    """Also what the run's settings should say about what is called."""
    settings, traffic, endpoint = plan.settings, plan.traffic, plan.endpoint
    words = [set(segment.tokenizer.words) for segment in traffic.segments if segment.tokenizer]
    setup = Setup(
        calls=None,
        window=traffic.window,
        timeout_s=settings["timeout"],
        segments=[segment.name for segment in traffic.segments],
        prompt_seed=traffic.seed_of("prompts"),
        salt=salt,
        keeps_text=settings["keep_text"],
        words=sorted(set.intersection(*words)) if words else None,
    )
    if endpoint is not None:
        setup.calls = endpoint.calls(plan.parts, plan.models)
        setup.sends_history = setup.calls.destinations[0][1].sends_history
        staffing = Staffing(setup, workers=settings["workers"], keys=endpoint.cloud_keys)
        return staffing, {"address": endpoint.route.address[0]}
    from trilemma.load.function import Function
    from trilemma.load.function_worker import thread_starter

    assert function is not None
    measured = Function(function[0], plan.models)
    setup.sends_history = measured.takes_messages
    prompts = (prompt for segment in traffic.segments if segment.prompts for prompt in segment.prompts.prompts)
    if not measured.takes_prompt and any(segment.prompts for segment in traffic.segments):
        raise InputError(f"{measured.name} takes no prompt; give it a parameter called prompt, or messages")
    if not measured.takes_messages and any(prompt.message_count > 1 or prompt.has_media for prompt in prompts):
        plan.notes.append(f"{measured.name} has no parameter called messages, so it gets only each prompt's last text.")
    return Staffing(setup, thread_starter(measured, function[1]), workers=1), {"function": measured.name}


def on_a_cluster(plan: Plan, staffing: Staffing) -> tuple[Staffing, "Remote | None"]:
    if (address := plan.settings["ray"]) is None:
        return staffing, None
    with needs_extra("ray", "--ray"):
        from trilemma.load.remote import LEAD_NS, Remote

    remote = Remote(address, plan.traffic, staffing.workers, staffing.setup)
    return replace(
        staffing, start=remote.start, workers=remote.workers, offset_ns=remote.offset_ns, lead_ns=LEAD_NS
    ), remote
