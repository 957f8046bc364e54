"""A prediction for a fleet or a whole deployment, with what each what-if would change."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from trilemma.analysis.summary import LoadedResult
from trilemma.analysis.verdict import WARMUP_SHARE, Verdict
from trilemma.capacity.simulator.scenario import Scenario
from trilemma.capacity.syntax import AskedTechnique
from trilemma.errors import InputError
from trilemma.jobs.deploying import architect_for, long_enough, with_the_presets_burst
from trilemma.jobs.layout import is_a_deployment
from trilemma.jobs.policies import check_exportable, policy_of
from trilemma.jobs.scenario import rate_curve, scenario_of
from trilemma.jobs.settings import Settings
from trilemma.loadgen.plan import find_time_budget
from trilemma.plan.prediction import Effect, Prediction, predict, predict_with_records
from trilemma.records.manifest import Window
from trilemma.twin.fitted import read_twin

_MOST_WHAT_IFS = 12
_AMPLE_REQUESTS = 20_000  # with these, the twin's error outweighs chance, unless a target asks for more
_MOST_REQUESTS = 500_000
_LONGEST_S = 2 * 86_400.0
_MARGIN = 1.5  # on the requests that a target asks for, which is a rough guess
_MOST_GROWTH = 8.0
_SHOWN = (("ttft", "p50"), ("ttft", "p95"), ("tpot", "p50"), ("e2e", "p95"))


class Predictor:
    """With `is_real`, a server gets the same load, so nothing is added to it. `export` is an autoscaler's flag."""

    def __init__(
        self,
        twin: Path | None,
        settings: Settings,
        *,
        is_real: bool = False,
        drilled: bool = False,
        export: str | None = None,
    ) -> None:
        self.settings = settings = settings if is_real else with_the_presets_burst(settings)
        self._twin = twin
        self._may_lengthen = False
        self._trials: list[tuple[str, Scenario]] = []
        if twin and not (drilled or export or is_a_deployment(settings)):
            self.scenario = scenario_of(read_twin(twin), settings, billed=True)
            self._may_lengthen = find_time_budget(settings) is not None
            return
        self.settings = settings if is_real else long_enough(settings)
        architect, layout = architect_for(twin, self.settings)
        check_exportable(layout.main, export)
        self.scenario = architect.planned(layout)
        self._trials = [(name, architect.planned(layout.using(*own))) for name, own in what_ifs(settings)]

    def open(self, *, curve: bool = False) -> LoadedResult[Prediction]:
        prediction, part = predict_with_records(self.scenario)
        while self._may_lengthen and (duration_s := _longer_s(self.scenario, prediction)):
            warmup_s = self.settings["warmup"] if self.settings.is_given("warmup") else WARMUP_SHARE * duration_s
            longer = self.settings.changed(warmup=round(warmup_s, 3), duration=duration_s)
            self.scenario = scenario_of(self.scenario.fitted, longer, billed=True)
            prediction, part = predict_with_records(self.scenario)
        usual = self.scenario
        prediction.what_if = _effects(usual, prediction, self._trials)
        return LoadedResult(
            prediction, part, curve=rate_curve(usual) if curve else (), policy=policy_of(usual, self.settings)
        )

    def over(self, window: Window) -> Prediction:
        """Predicts the very requests of a measured run that chose its own window."""
        settings = self.settings.changed(warmup=window.warmup_s, duration=window.duration_s, budget=None)
        return predict(Predictor(self._twin, settings, is_real=True).scenario)


def _longer_s(scenario: Scenario, prediction: Prediction) -> float | None:
    """Returns a longer window if that could decide an open target. Simulated time is cheap, so it is generous."""
    duration_s = scenario.demand.window.duration_s
    sent = max(1, prediction.requests.sent or 0)
    undecided = [target for target in prediction.targets if target.verdict is Verdict.UNDECIDED]
    if prediction.verdict is not Verdict.UNDECIDED or not duration_s:
        return None
    asked = sent + _MARGIN * max(target.more_requests or 0 for target in undecided)
    wanted = max(_AMPLE_REQUESTS, min(asked, _MOST_GROWTH * sent))
    if asked > sent:
        wanted = max(wanted, 2 * sent)
    longer_s = min(_LONGEST_S, duration_s * min(wanted, _MOST_REQUESTS) / sent)
    return round(longer_s) if longer_s > _MARGIN * duration_s else None


def what_ifs(settings: Settings) -> Iterator[tuple[str, tuple[AskedTechnique, ...]]]:
    """Each by itself, and then all together, unless some are alternatives to each other."""
    asked = settings["what_if"]
    if len(asked) > _MOST_WHAT_IFS:
        raise InputError(f"{settings.place('what_if')}: expected up to {_MOST_WHAT_IFS}")
    yield from ((own.text, (own,)) for own in asked)
    if len({own.name for own in asked}) == len(asked) > 1 and sum("twin" in own.figures for own in asked) < 2:
        yield "all together", tuple(asked)


def _effects(usual: Scenario, prediction: Prediction, trials: Sequence[tuple[str, Scenario]]) -> list[Effect]:
    tried = [effect_of(name, own, predict(own), usual) for name, own in trials]
    return [effect_of("as it is", usual, prediction, usual), *tried] if tried else []


def effect_of(name: str, scenario: Scenario, prediction: Prediction, usual: Scenario) -> Effect:
    assert scenario.plan and usual.plan and prediction.deployment
    added, main = [own for own in scenario.plan.techniques if own not in usual.plan.techniques], scenario.plan.main
    effect = Effect(
        name=name,
        verdict=prediction.verdict,
        latency_ms={f"{metric}.{key}": getattr(prediction.latency_ms[metric], key) for metric, key in _SHOWN},
        missed_s=prediction.deployment.missed_s,
        replica_rate=round(main.full_rate, 3) if main and main.full_rate else None,
        replicas=prediction.deployment.components[main.name].mean if main else None,
        month_usd=prediction.deployment.month_usd,
    )
    if len(added) == 1:
        _, effect.basis, effect.because = added[0]
    elif added:
        effect.basis, effect.because = "assumed", "No twin was fitted to them together."
    return effect
