"""The settings of the degradation ladder, which a gateway and a simulated deployment share."""

from typing import Annotated, NamedTuple

from trilemma import units
from trilemma.config import values
from trilemma.config.schema import Option, Section, Settings
from trilemma.config.values import CommaList, Count, ValueType
from trilemma.errors import InputError
from trilemma.policy.overload import DegradationStep, LadderConfig, Rung

PARTIAL_SHARE = values.share(1e-4, 0.99, "a share above 0%, up to 99%")
NONZERO_SHARE = values.share(1e-4, 1, "a share above 0%, up to 100%")
TOKEN_COUNT = Count(1, 10**7)


class _StepAmount(NamedTuple):
    """The amount that may follow a ladder step's name. Without a default, it must follow."""

    type: ValueType[float] | ValueType[int]
    example: str
    default: float | None = None


_STEP_AMOUNTS = {
    DegradationStep.SMALLER_MODEL: _StepAmount(NONZERO_SHARE, "50%", default=1.0),
    DegradationStep.SHORTER_PROMPT: _StepAmount(PARTIAL_SHARE, "30%"),
    DegradationStep.NO_TOOLS: _StepAmount(TOKEN_COUNT, "400", default=0.0),
    DegradationStep.CAP_OUTPUT: _StepAmount(TOKEN_COUNT, "128"),
    DegradationStep.CACHED_ANSWERS: _StepAmount(NONZERO_SHARE, "20%"),
}


def parse_ladder(text: str) -> tuple[Rung, ...]:
    """Parses steps such as `shorter-prompt 30%, cap-output 128, shed`."""
    if text.strip() in ("", "none"):
        return ()
    rungs: list[Rung] = []
    for step_text in text.split(","):
        rung = _parse_rung(step_text.strip())
        earlier = [earlier_rung.step for earlier_rung in rungs]
        if rung.step in earlier:
            raise InputError(f"{rung.step} comes twice")
        if DegradationStep.SHED in earlier:
            raise InputError(f"{rung.step} cannot come after shed")
        rungs.append(rung)
    return tuple(rungs)


def _parse_rung(text: str) -> Rung:
    name, _, amount_text = text.partition(" ")
    step = DegradationStep(values.parse_choice(name.replace("_", "-"), DegradationStep))
    amount = _STEP_AMOUNTS.get(step)
    if amount is None:
        if amount_text:
            raise InputError(f"write {step}, not {text[:60]!r}")
        return Rung(step, 0.0)
    if amount_text:
        return Rung(step, amount.type.parse(amount_text))
    if amount.default is None:
        raise InputError(f"write {step} {amount.example}, not {text[:60]!r}")
    return Rung(step, amount.default)


def parse_unbounded_share(text: str) -> float:
    """Parses a percentage that may be over 100%."""
    number = text.strip()
    if number.endswith("%"):
        share = units.parse_number(number[:-1]) / 100
        if 0 < share <= 100:
            return share
    raise InputError(f"expected a share above 0% with its sign, such as 90% or 150%, not {text[:60]!r}")


_PRESSURE = ValueType("SHARE", parse_unbounded_share, values.format_percentage)


class LadderThresholds(Settings, frozen=True):
    """When a ladder goes up or down a step."""

    section = Section("ladder", "the degradation ladder", prefix="ladder_")

    high: Annotated[
        float,
        Option(_PRESSURE, "The ladder goes up a step above this pressure. Above 100%, requests are queueing."),
    ] = 1.0
    low: Annotated[float, Option(_PRESSURE, "The ladder goes down a step below this pressure.")] = 0.7
    climb_s: Annotated[
        int, Option(values.whole_seconds(0, 3600), "How long the pressure must stay high for each step up.")
    ] = 2
    calm_s: Annotated[
        int, Option(values.whole_seconds(0, 3600), "How long the pressure must stay low for each step down.")
    ] = 15

    def build_config(self, rungs: tuple[Rung, ...]) -> LadderConfig:
        """Returns a ladder of these rungs, with these thresholds."""
        return LadderConfig(rungs=rungs, high=self.high, low=self.low, climb_s=self.climb_s, calm_s=self.calm_s)


class LadderSettings(LadderThresholds, frozen=True):
    """The steps by which a simulated deployment degrades under overload, and when it takes them."""

    steps: Annotated[
        tuple[Rung, ...] | None,
        Option(
            CommaList("STEP,STEP,...", parse_ladder),
            f"The degradations to use under overload, in order. They are {', '.join(DegradationStep)}.",
            name="ladder",
            example=["shorter-prompt 30%", "cap-output 128", "shed"],
        ),
    ] = None
