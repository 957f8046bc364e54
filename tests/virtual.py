"""Runs and whole sweeps against a twin, on its virtual clock."""

from trilemma.jobs.keywords import entries_of
from trilemma.jobs.options import BY_KEY
from trilemma.jobs.scenario import scenario_of
from trilemma.jobs.settings import Settings
from trilemma.judge.needs import fewest_requests
from trilemma.judge.targets import Target
from trilemma.plan.level_runs import run_levels
from trilemma.plan.stages import stage_of
from trilemma.plan.sweep_result import is_searched, summarise_sweep
from trilemma.plan.sweep_steps import START_S, Aim, Left, Planner
from trilemma.records.sweeps import Kind, StageEntry, SweepEnding, SweepFile
from trilemma.twin.model import Twin
from trilemma.twin.stored import Fitted

_NOTHING = dict.fromkeys(("step_ms", "decode_ms", "context_ms", "prefill_ms", "attention_ms", "ttft_offset_ms"), 0.0)


def bare(**settings):
    """A twin that has only the times and limits that are given."""
    return Twin(**_NOTHING | {"max_sequences": None, "max_kv_tokens": None} | settings)


def slots(count):
    """With 11 tokens a reply, it is a queue of this many servers that each take 40 ms."""
    return bare(step_ms=2, ttft_offset_ms=18, turnaround_ms=18, max_sequences=count)


def scenario(twin, **settings):
    fitted = twin if isinstance(twin, Fitted) else Fitted(engine=twin)
    return scenario_of(fitted, Settings(entries_of(settings, BY_KEY)))


def summary(twin, **settings):
    return scenario(twin, **settings).run()[0]


def evidence(twin, name="run", assumed_replicas=1, **settings):
    planned = scenario(twin, **settings)
    return run_levels(planned.run()[1], planned.manifest, name, assumed_replicas, 1000)


def swept(twin, budget_s, *, seed=0, for_a_fit=None, found=None, start_s=START_S, **settings):
    """`found` collects each stage's evidence for a fit, whose lengths `for_a_fit` gives."""
    texts = settings.pop("targets", [])
    targets, stages, used_s = [Target.parse(text) for text in texts], [], 0.0
    texts = [text for text, target in zip(texts, targets, strict=True) if is_searched(target)]
    fewest = max((fewest_requests(target, 10) for target in filter(is_searched, targets)), default=0)
    aim = Aim(budget_s=budget_s, max_concurrency=1024, fewest=fewest, fit_lengths=for_a_fit)
    while used_s < budget_s and (step := Planner(aim, stages).next_step(Left(budget_s - used_s))):
        window, name = step.window, f"{len(stages)}-{step.kind}"
        own = {"rate": step.rate, "concurrency": step.concurrency, "seed": seed * 1000 + len(stages)}
        own |= {"warmup": window.warmup_s, "duration": window.duration_s, "requests": window.requests}
        if step.lengths:
            given, made = (f"{max(1, round(0.6 * n))}..{round(1.4 * n)}" for n in step.lengths)
            own |= {"input_tokens": given, "output_tokens": made, "shared_prefix": f"{step.shared_prefix:.0%}"}
        alone = step.kind is Kind.SATURATION and step.concurrency == 1
        planned = scenario(twin, **settings | own, targets=texts if step.kind is Kind.LATENCY or alone else None)
        result, table, _ = planned.run()
        wall_s = start_s + float((table["start_s"] + table["e2e_ms"] / 1000).max())
        entry = StageEntry(folder=name, kind=step.kind, label=step.label, wall_s=wall_s)
        stages.append(stage_of(entry, table, planned.manifest, result))
        if found is not None and step.kind is not Kind.PROBE:
            found.append(run_levels(table, planned.manifest, name, 1, 1000))
        used_s += wall_s
    file = SweepFile(trilemma_version="0", settings={}, max_concurrency=1024, budget_s=budget_s, elapsed_s=used_s)
    file.ending = SweepEnding.COMPLETE
    return summarise_sweep(file, stages, targets)
