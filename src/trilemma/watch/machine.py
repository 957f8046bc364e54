"""The machine that makes the load: how busy its cores are, and its processors' energy."""

import os
from pathlib import Path

import psutil

from trilemma.watch.watcher import UnreadableError

POWERCAP = Path("/sys/class/powercap")
_NOT_BUSY = ("idle", "iowait")
_COUNTED_TWICE = ("guest", "guest_nice", "interrupt", "dpc")


def core_times() -> dict[str, float]:
    """Of the cores that this process may use. Time that a hypervisor took counts as busy."""
    try:
        cores = [times._asdict() for times in psutil.cpu_times(percpu=True)]
    except (OSError, psutil.Error) as error:
        raise UnreadableError(str(error)) from None
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    cores = [cores[number] for number in usable] if max(usable) < len(cores) else cores
    total = sum(seconds for times in cores for name, seconds in times.items() if name not in _COUNTED_TWICE)
    idle = sum(times.get(name, 0.0) for times in cores for name in _NOT_BUSY)
    return {"client_busy_s_total": total - idle, "client_core_s_total": total}


class Rapl:
    """The energy of whole processor packages, whatever runs on them."""

    def __init__(self, root: Path = POWERCAP) -> None:
        try:
            zones = [zone for zone in sorted(root.glob("intel-rapl:*")) if zone.name.count(":") == 1]
            self._zones = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
            self._ranges = [int((zone / "max_energy_range_uj").read_text()) for zone in self._zones]
        except (OSError, ValueError):
            self._zones = []
        if not self._zones:
            raise UnreadableError("this machine shows no RAPL counters")
        self._last, self._microjoules = self._counters(), 0

    def __call__(self) -> dict[str, float]:
        counters = self._counters()
        for count, last, wrap in zip(counters, self._last, self._ranges, strict=True):
            self._microjoules += count - last + wrap * (count < last)
        self._last = counters
        return {"cpu_energy_j_total": self._microjoules / 1e6}

    def _counters(self) -> list[int]:
        try:
            return [int((zone / "energy_uj").read_text()) for zone in self._zones]
        except (OSError, ValueError):
            raise UnreadableError("the RAPL counters cannot be read; most systems keep them for root") from None
