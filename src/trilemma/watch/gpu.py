"""NVIDIA GPUs, through NVML. Busy time and energy are the whole device's, whoever uses it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence, Set
from time import monotonic

from trilemma.errors import InputError
from trilemma.watch.watcher import UnreadableError


class Gpus:
    """Those that `numbers` name, or else those on which one of the processes runs."""

    def __init__(self, process_ids: Callable[[], Set[int]], numbers: Sequence[int] | None = None) -> None:
        try:
            import pynvml
        except ImportError:
            raise UnreadableError("the extra gpu is not installed") from None
        self._nvml, self._process_ids = pynvml, process_ids
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise UnreadableError(f"NVML cannot be used ({error})") from None
        if numbers and max(numbers) >= count:
            raise InputError(f"--gpus: there is no GPU {max(numbers)}; this machine has {count}, from 0")
        self._devices = {}
        for number in numbers or range(count):
            try:
                self._devices[number] = pynvml.nvmlDeviceGetHandleByIndex(number)
            except pynvml.NVMLError as error:
                # A shared machine may deny us other users' GPUs, which matters only for one that was named.
                if numbers:
                    raise UnreadableError(f"GPU {number} cannot be read ({error})") from None
        self._named, self._used = bool(numbers), set(numbers or ())
        self._energy_mj: dict[int, int] = {}
        self._joules: float | None = None
        self._busy_s: float | None = None
        self._read_at = monotonic()

    def __call__(self) -> dict[str, float]:
        self._find_used()
        if not self._used:
            raise UnreadableError("the process is on no readable GPU, or a container hides its id; give --gpus")
        nvml, elapsed, readings = self._nvml, monotonic() - self._read_at, {}
        self._read_at += elapsed
        devices = {number: self._devices[number] for number in self._used}
        with contextlib.suppress(nvml.NVMLError):
            share = sum(nvml.nvmlDeviceGetUtilizationRates(device).gpu for device in devices.values()) / 100
            self._busy_s = readings["gpu_busy_s_total"] = (
                0.0 if self._busy_s is None else self._busy_s + share * elapsed
            )
        with contextlib.suppress(nvml.NVMLError):
            readings["gpu_memory_bytes"] = sum(nvml.nvmlDeviceGetMemoryInfo(device).used for device in devices.values())
        with contextlib.suppress(nvml.NVMLError):
            energy = {number: nvml.nvmlDeviceGetTotalEnergyConsumption(device) for number, device in devices.items()}
            rise = sum(max(0, count - self._energy_mj.get(number, count)) for number, count in energy.items())
            self._energy_mj, self._joules = energy, (self._joules or 0.0) + rise / 1000
            readings["gpu_energy_j_total"] = self._joules
        return readings

    def facts(self) -> dict[str, str]:
        self._find_used()
        with contextlib.suppress(self._nvml.NVMLError):
            if names := Counter(self._nvml.nvmlDeviceGetName(self._devices[number]) for number in self._used):
                accelerator = ", ".join(f"{count} x {name}" for name, count in names.items())
                return {"accelerator": accelerator, "driver": f"NVIDIA {self._nvml.nvmlSystemGetDriverVersion()}"}
        return {}

    def _find_used(self) -> None:
        for number, device in () if self._named else self._devices.items():
            with contextlib.suppress(self._nvml.NVMLError):
                if any(
                    user.pid in self._process_ids() for user in self._nvml.nvmlDeviceGetComputeRunningProcesses(device)
                ):
                    self._used.add(number)
