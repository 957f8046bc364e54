"""First targets for three kinds of service. They are starting points, and no standard."""

from typing import NamedTuple

from trilemma.judge.targets import Target


class Preset(NamedTuple):
    """The burst is added only to a simulated load, never to one that a real server gets."""

    targets: tuple[str, ...]
    burst: str

    def under(self, own: list[Target]) -> list[Target]:
        stated = {target.figure for target in own}
        return [target for target in map(Target.parse, self.targets) if target.figure not in stated] + own


PRESETS = {
    "free-chat": Preset(
        ("ttft.p95<3s", "tpot.p95<100ms", "errors<2%", "cost.mean<0.002usd", "burst.degraded<60s"), "5x for 2m"
    ),
    "paid-research": Preset(
        ("ttft.p95<5s", "e2e.p95<2m", "errors<0.5%", "cost.mean<0.25usd", "burst.degraded<10s"), "3x for 2m"
    ),
    "reference": Preset(("ttft.p50<500ms", "ttft.p95<1.5s", "cost.mean<0.02usd", "burst.degraded<30s"), "10x for 60s"),
}
