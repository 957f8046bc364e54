"""Monitors the server and this machine during a run: metrics, CPU, memory, GPUs, energy, and the server's spans.

A gauge is a function that returns readings by name, or raises UnreadableError. A name that ends in `_total` is a
counter. `RunMonitor` chooses the gauges, and `GaugeSampler` appends their readings to the run's timeline.
"""

import contextlib
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from time import monotonic, perf_counter_ns
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import psutil
from msgspec.structs import replace

from trilemma.errors import InputError
from trilemma.loadgen.endpoint import Endpoint
from trilemma.loadgen.engine_info import (
    build_discovered_scraper,
    fetch_server_info,
    is_self_hosted,
    metrics_path,
    sanitize_engine_info,
)
from trilemma.loadgen.engine_metrics import ENGINES_BY_PREFIX, MetricsScraper, UnreadableError
from trilemma.loadgen.settings import RunSettings, WatchSettings
from trilemma.net.connection import Inflater
from trilemma.net.url import NetError, ServerRoute, Url, basic_auth, find_proxy
from trilemma.records.manifest import EngineInfo, Manifest, Notice
from trilemma.records.reading import append_readings
from trilemma.records.storage import SPANS_FILE
from trilemma.text import quote
from trilemma.units import counted

if TYPE_CHECKING:
    from trilemma.net.server import HttpRequest

Gauge = Callable[[], Mapping[str, float]]

_CLIENT_INTERVAL_S = 1.0
_MAX_BACKOFF_S = 10.0
_NAMED_PAGE_TIMEOUT_S = 4.0
# An engine's streams stall while it renders its page. One that the user did not name is therefore read so seldom that
# this takes about 0.5% of the time, which is less than a p99 leaves out, and more seldom still when it gets slow.
_DISCOVERED_TIME_SHARE = 0.005
_DISCOVERED_MIN_INTERVAL_S = 1.0
_DISCOVERED_MAX_INTERVAL_S = 3.0
_DISCOVERED_BACKOFF = 20.0
_DISCOVERED_LAST_READING_S = 1.0
_MIXED_METRICS = (
    "The metrics came from more than one process, as they do through a load balancer, so the server's times, cache "
    "hits and preemptions are unknown. To get them, measure one replica at its own address."
)
_POWERCAP = Path("/sys/class/powercap")
_IDLE_CPU_TIMES = ("idle", "iowait")
_DUPLICATE_CPU_TIMES = ("guest", "guest_nice", "interrupt", "dpc")  # each is part of another
_TRACING_FLAGS = {"vLLM": "--otlp-traces-endpoint", "SGLang": "--enable-trace --otlp-traces-endpoint"}
_PLAIN_TEXT = {"content-type": "text/plain"}


class RunMonitor:
    """The gauges of one run. Creating it checks that those the user named can be read; any other may be absent."""

    def __init__(self, settings: RunSettings, endpoint: Endpoint | None, run_models: Iterable[str | None] = ()) -> None:
        models = tuple(filter(None, run_models))
        server = fetch_server_info(settings, endpoint, models)
        self._settings = settings
        self._schedules = {"client": GaugeSchedule(read_core_times, _CLIENT_INTERVAL_S)}
        self._absence_reasons: dict[str, str] = {}  # by gauge
        self._flags = {"process": "--process"}  # of the gauges whose failures deserve a warning
        self._secrets = endpoint.secrets() if endpoint else []
        self._scraper: MetricsScraper | None = None
        self._discovered_url: Url | None = None
        self._engine = server.engine if endpoint and is_self_hosted(endpoint) else None
        self.process_name: str | None = None
        self.facts: dict[str, str] = {}  # about this machine, for the disclosure

        if settings.watch.metrics:
            self._add_named_page(settings.watch.metrics, endpoint, models)
        elif endpoint and server.metrics_url:
            self._add_discovered_page(build_discovered_scraper(endpoint, server.metrics_url, models), server.scrape_s)
            self._discovered_url = replace(server.metrics_url, query="")
        elif server.why_no_metrics:
            self._absence_reasons["metrics"] = server.why_no_metrics
        self._add_gpus(self._add_process())

    @contextlib.contextmanager
    def running(self, folder: Path, manifest: Manifest) -> Iterator["GaugeSampler"]:
        """Gives a sampler to start with the load. At the end it stops, and the manifest says what could not be read."""
        manifest.engine = self._engine
        if self._discovered_url:
            manifest.raw_settings["metrics"] = quote(str(self._discovered_url), self._secrets)
        sampler = GaugeSampler(self._schedules, folder)
        try:
            yield sampler
        finally:
            sampler.stop()
            self._record_failures(sampler, manifest)

    def _add_named_page(self, url: Url, endpoint: Endpoint | None, models: tuple[str, ...]) -> None:
        engine = self._engine or EngineInfo()
        if url.path in ("", "/"):
            url = replace(url, path=metrics_path(engine.name))
        # The endpoint's key goes only to the endpoint's origin.
        headers = endpoint.headers() if endpoint and endpoint.url.origin == url.origin else {}
        if url.login:
            headers["authorization"] = basic_auth(url.login)
        self._secrets += url.secrets()
        route = ServerRoute.find(url, find_proxy(url, os.environ), endpoint.ca if endpoint else None)
        scraper = MetricsScraper(route, url, headers, models, timeout_s=_NAMED_PAGE_TIMEOUT_S)
        try:
            page = scraper.fetch_page()
        except UnreadableError as error:
            cause = f"cannot scrape {url}: {quote(str(error), self._secrets)}"
            raise self._settings.error(WatchSettings.metrics, cause) from None
        if page.engine is None and not scraper.last_page_was_blank:  # TGI shows a metric only once it has been used
            cause = f"{url} shows none of the metrics of {', '.join(ENGINES_BY_PREFIX.values())}"
            raise self._settings.error(WatchSettings.metrics, cause)
        self._engine = sanitize_engine_info(engine.filled_from(page.engine_settings()), self._secrets)
        self._scraper = scraper
        self._flags["metrics"] = "--metrics"
        self._schedules["metrics"] = GaugeSchedule(scraper, self._settings.watch.every_s)

    def _add_discovered_page(self, scraper: MetricsScraper, scrape_s: float) -> None:
        if self._settings.is_set(WatchSettings.every_s):
            interval_s = self._settings.watch.every_s
        else:
            interval_s = max(scrape_s / _DISCOVERED_TIME_SHARE, _DISCOVERED_MIN_INTERVAL_S)
            interval_s = min(interval_s, _DISCOVERED_MAX_INTERVAL_S)
        self._scraper = scraper
        self._schedules["metrics"] = GaugeSchedule(scraper, interval_s, _DISCOVERED_BACKOFF, _DISCOVERED_LAST_READING_S)

    def _add_process(self) -> "ProcessGauge | None":
        watch = self._settings.watch
        if not watch.process:
            self._absence_reasons |= dict.fromkeys(("process", "rapl"), "no process was named with --process")
            return None
        process = ProcessGauge(watch.process)
        self.process_name = process.name
        self._schedules["process"] = GaugeSchedule(process, watch.every_s)
        try:
            self._schedules["rapl"] = GaugeSchedule(RaplGauge(), watch.every_s)
        except UnreadableError as error:
            self._absence_reasons["rapl"] = str(error)
        return process

    def _add_gpus(self, process: "ProcessGauge | None") -> None:
        watch = self._settings.watch
        if not (process or watch.gpus):
            return
        try:
            gpus = GpuGauge(lambda: process.ids if process else set(), watch.gpus)
        except UnreadableError as error:
            if watch.gpus:
                raise self._settings.error(WatchSettings.gpus, str(error)) from None
            self._absence_reasons["gpu"] = str(error)
            return
        self._schedules["gpu"] = GaugeSchedule(gpus, watch.every_s)
        self.facts = gpus.facts()

    def _record_failures(self, sampler: "GaugeSampler", manifest: Manifest) -> None:
        manifest.unwatched = dict(self._absence_reasons)
        for name, failures in sampler.failures.items():
            if not failures:
                continue
            reason = quote(failures[-1], self._secrets)
            manifest.unwatched[name] = reason
            if name in self._flags:
                missed = f"{counted(len(failures), 'reading')} for {self._flags[name]} failed: {reason}"
                manifest.notices.append(Notice("readings_missed", f"{missed}. Check that it stayed up."))
        if self._scraper and self._scraper.saw_several_replicas:
            manifest.unwatched["counters"] = "the metrics came from more than one process"
            manifest.notices.append(Notice("metrics_mixed", _MIXED_METRICS))


class GaugeSchedule(NamedTuple):
    """A gauge, and how often it is read."""

    gauge: Gauge
    interval_s: float
    backoff: float = 0.0  # the pause after a reading is at least this many times as long as the reading took
    last_reading_s: float = 5.0  # how long the end of the run waits for it


class _GaugeReading(NamedTuple):
    """One attempt to read a gauge."""

    began_ns: int
    ended_ns: int
    values: Mapping[str, float] | None  # None if it failed


class GaugeSampler:
    """Appends the gauges' readings to a run's timeline. Each gauge has a thread, so a slow one delays no other.

    Creating it reads every gauge once, so that the counters have a value from before the first request.
    """

    def __init__(self, schedules: Mapping[str, GaugeSchedule], folder: Path) -> None:
        self._schedules = schedules
        self._folder = folder
        self.failures: dict[str, list[str]] = {name: [] for name in schedules}
        self._first_readings = {name: self._read(name) for name in schedules}
        self._threads: dict[str, threading.Thread] = {}
        self._first_stored_ns: dict[str, int] = {}
        self._last_stored_ns: dict[str, int] = {}
        self._known_counters: set[str] = set()
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._closed = False

    def start(self, origin_ns: int) -> None:
        """Starts the threads. `origin_ns` is the `perf_counter_ns` reading at which the run begins."""
        self._origin_ns = origin_ns
        for name, reading in self._first_readings.items():
            self._store(name, reading)
            self._threads[name] = threading.Thread(target=self._sample, args=[name], daemon=True)
            self._threads[name].start()

    def stop(self) -> None:
        """Takes a last reading of each gauge. A later one is dropped, so the stored run gives the figures shown."""
        self._stopping.set()
        stopped_s = monotonic()
        for name, thread in self._threads.items():
            thread.join(max(0.0, stopped_s + self._schedules[name].last_reading_s - monotonic()))
        with self._lock:
            self._closed = True

    def _sample(self, name: str) -> None:
        schedule = self._schedules[name]
        reading = self._first_readings[name]
        if not schedule.backoff:  # a gauge that burdens the server is not read just as the first requests arrive
            reading = self._read(name)
            self._store(name, reading)
        is_last = False
        while not is_last:
            backoff_s = schedule.backoff * (reading.ended_ns - reading.began_ns) / 1e9
            is_last = self._stopping.wait(max(schedule.interval_s, min(backoff_s, _MAX_BACKOFF_S)))
            reading = self._read(name)
            self._store(name, reading)

    def _read(self, name: str) -> _GaugeReading:
        began_ns = perf_counter_ns()
        try:
            values = self._schedules[name].gauge()
        except UnreadableError as error:
            self.failures[name].append(str(error))
            return _GaugeReading(began_ns, perf_counter_ns(), None)
        return _GaugeReading(began_ns, perf_counter_ns(), values)

    def _store(self, name: str, reading: _GaugeReading) -> None:
        with self._lock:
            if reading.values is None or self._closed:
                return
            # Some servers show a counter only once it has counted something. Until then it was zero.
            zeros = {key: 0.0 for key in reading.values if key.endswith("_total") and key not in self._known_counters}
            if name in self._first_stored_ns:
                for at_ns in sorted({self._first_stored_ns[name], self._last_stored_ns[name]}):
                    self._append(at_ns, zeros)
            self._append(reading.ended_ns, reading.values)
            self._known_counters.update(zeros)
            self._first_stored_ns.setdefault(name, reading.ended_ns)
            self._last_stored_ns[name] = reading.ended_ns

    def _append(self, at_ns: int, values: Mapping[str, float]) -> None:
        if values:
            append_readings(self._folder, (at_ns - self._origin_ns) / 1e9, values)


def read_core_times() -> dict[str, float]:
    """Returns the busy and total time of the cores that this process may use. A hypervisor's time counts as busy."""
    try:
        cores = [times._asdict() for times in psutil.cpu_times(percpu=True)]
    except (OSError, psutil.Error) as error:
        raise UnreadableError(str(error)) from None
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    if max(usable) < len(cores):
        cores = [cores[number] for number in usable]
    total_s = 0.0
    idle_s = 0.0
    for times in cores:
        total_s += sum(seconds for name, seconds in times.items() if name not in _DUPLICATE_CPU_TIMES)
        idle_s += sum(times.get(name, 0.0) for name in _IDLE_CPU_TIMES)
    return {"client_busy_s_total": total_s - idle_s, "client_core_s_total": total_s}


class _ProcessUse(NamedTuple):
    """What one process has used so far."""

    cpu_s: float = 0.0
    ended_children_cpu_s: float = 0.0
    memory_bytes: int = 0


class ProcessGauge:
    """The CPU time and resident memory of a local process, and of all that it has started."""

    def __init__(self, name_or_id: str) -> None:
        try:
            self._root = psutil.Process(int(name_or_id)) if name_or_id.isdecimal() else _find_process(name_or_id)
            self.name = f"{self._root.name()} ({self._root.pid})"
            self._root.cpu_times()
        except psutil.AccessDenied:
            raise InputError(f"--process: this user may not look at process {name_or_id}") from None
        except (psutil.Error, OverflowError, ValueError):
            raise InputError(f"--process: no process has the id {name_or_id[:20]}") from None
        self._cpu_s = 0.0
        self._previous = self._read_tree()
        self.ids = set(self._previous)

    def __call__(self) -> dict[str, float]:
        """Returns the current readings."""
        try:
            current = self._read_tree()
        except psutil.Error:
            raise UnreadableError("the process ended during the run") from None
        living_s = 0.0
        ended_s = 0.0
        for pid, use in current.items():
            before = self._previous.get(pid, _ProcessUse())
            living_s += use.cpu_s - before.cpu_s
            ended_s += use.ended_children_cpu_s - before.ended_children_cpu_s
        # A child that has ended shows up again in its parent, with the time that was counted while it lived.
        gone = [use for pid, use in self._previous.items() if pid not in current]
        already_counted_s = sum(use.cpu_s + use.ended_children_cpu_s for use in gone)
        self._cpu_s += max(0.0, living_s) + max(0.0, ended_s - already_counted_s)
        self._previous = current
        self.ids = set(current)
        memory_bytes = sum(use.memory_bytes for use in current.values())
        return {"process_cpu_s_total": self._cpu_s, "process_memory_bytes": memory_bytes}

    def _read_tree(self) -> dict[int, _ProcessUse]:
        if not self._root.is_running() or self._root.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(self._root.pid)
        uses = {}
        for process in (self._root, *self._root.children(recursive=True)):
            with contextlib.suppress(psutil.Error), process.oneshot():
                cpu = process.cpu_times()
                children_s = cpu.children_user + cpu.children_system
                uses[process.pid] = _ProcessUse(cpu.user + cpu.system, children_s, process.memory_info().rss)
        return uses


def _find_process(name: str) -> psutil.Process:
    """Returns the one process of this name whose parent has another name."""
    matches = {
        process.pid: process
        for process in psutil.process_iter(["name", "ppid", "status"])
        if process.info["name"] == name and process.pid != os.getpid() and process.info["status"] != "zombie"
    }
    roots = [process for process in matches.values() if process.info["ppid"] not in matches]
    if not roots:
        raise InputError(f"--process: no process is called {name[:60]!r}; give its exact name, or its id")
    if len(roots) > 1:
        ids = ", ".join(str(process.pid) for process in roots[:10])
        raise InputError(f"--process: {len(roots)} processes are called {name} ({ids}); give the id of one")
    return roots[0]


class RaplGauge:
    """The energy of whole processor packages, whatever runs on them, from Linux's RAPL counters."""

    def __init__(self, root: Path = _POWERCAP) -> None:
        try:
            zones = [zone for zone in sorted(root.glob("intel-rapl:*")) if zone.name.count(":") == 1]
            self._zones = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
            self._ranges_uj = [int((zone / "max_energy_range_uj").read_text()) for zone in self._zones]
        except (OSError, ValueError):
            self._zones = []
        if not self._zones:
            raise UnreadableError("this machine shows no RAPL counters")
        self._previous_uj = self._read_counters()
        self._total_uj = 0

    def __call__(self) -> dict[str, float]:
        """Returns the current reading."""
        counters_uj = self._read_counters()
        for current, previous, counter_range in zip(counters_uj, self._previous_uj, self._ranges_uj, strict=True):
            self._total_uj += current - previous
            if current < previous:  # it wrapped around
                self._total_uj += counter_range
        self._previous_uj = counters_uj
        return {"cpu_energy_j_total": self._total_uj / 1e6}

    def _read_counters(self) -> list[int]:
        try:
            return [int((zone / "energy_uj").read_text()) for zone in self._zones]
        except (OSError, ValueError):
            raise UnreadableError("the RAPL counters cannot be read; most systems keep them for root") from None


class GpuGauge:
    """The NVIDIA GPUs with these `numbers`, or else those on which one of the processes runs.

    Busy time and energy are the whole device's, whoever uses it.
    """

    def __init__(self, get_process_ids: Callable[[], Set[int]], numbers: Sequence[int] | None = None) -> None:
        try:
            import pynvml
        except ImportError:
            raise UnreadableError("the extra gpu is not installed") from None
        self._nvml = pynvml
        self._get_process_ids = get_process_ids
        self._devices = self._open_devices(numbers)
        self._were_named = bool(numbers)
        self._used_numbers = set(numbers or ())
        self._previous_energy_mj: dict[int, int] = {}
        self._energy_j = 0.0
        self._busy_s: float | None = None
        self._last_read_s = monotonic()

    def __call__(self) -> dict[str, float]:
        """Returns those of the readings that the devices support."""
        self._find_used_devices()
        if not self._used_numbers:
            raise UnreadableError("the process is on no readable GPU, or a container hides its id; give --gpus")
        nvml = self._nvml
        elapsed_s = monotonic() - self._last_read_s
        self._last_read_s += elapsed_s
        devices = {number: self._devices[number] for number in self._used_numbers}
        readings = {}
        with contextlib.suppress(nvml.NVMLError):
            busy_gpus = sum(nvml.nvmlDeviceGetUtilizationRates(device).gpu for device in devices.values()) / 100
            self._busy_s = 0.0 if self._busy_s is None else self._busy_s + busy_gpus * elapsed_s
            readings["gpu_busy_s_total"] = self._busy_s
        with contextlib.suppress(nvml.NVMLError):
            readings["gpu_memory_bytes"] = sum(nvml.nvmlDeviceGetMemoryInfo(device).used for device in devices.values())
        with contextlib.suppress(nvml.NVMLError):
            energy_mj = {number: nvml.nvmlDeviceGetTotalEnergyConsumption(device) for number, device in devices.items()}
            rise_mj = sum(max(0, mj - self._previous_energy_mj.get(number, mj)) for number, mj in energy_mj.items())
            self._previous_energy_mj = energy_mj
            self._energy_j += rise_mj / 1000
            readings["gpu_energy_j_total"] = self._energy_j
        return readings

    def facts(self) -> dict[str, str]:
        """Returns the accelerators and their driver, for the disclosure."""
        self._find_used_devices()
        with contextlib.suppress(self._nvml.NVMLError):
            names = Counter(self._nvml.nvmlDeviceGetName(self._devices[number]) for number in self._used_numbers)
            if names:
                accelerator = ", ".join(f"{count} x {name}" for name, count in names.items())
                return {"accelerator": accelerator, "driver": f"NVIDIA {self._nvml.nvmlSystemGetDriverVersion()}"}
        return {}

    def _open_devices(self, numbers: Sequence[int] | None) -> dict[int, Any]:
        nvml = self._nvml
        try:
            nvml.nvmlInit()
            count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError as error:
            raise UnreadableError(f"NVML cannot be used ({error})") from None
        if numbers and max(numbers) >= count:
            raise InputError(f"--gpus: there is no GPU {max(numbers)}; this machine has {count}, from 0")
        devices = {}
        for number in numbers or range(count):
            try:
                devices[number] = nvml.nvmlDeviceGetHandleByIndex(number)
            except nvml.NVMLError as error:
                # A shared machine may deny us other users' GPUs, which matters only for one that was named.
                if numbers:
                    raise UnreadableError(f"GPU {number} cannot be read ({error})") from None
        return devices

    def _find_used_devices(self) -> None:
        if self._were_named:
            return
        for number, device in self._devices.items():
            with contextlib.suppress(self._nvml.NVMLError):
                processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(device)
                if any(process.pid in self._get_process_ids() for process in processes):
                    self._used_numbers.add(number)


class SpanReceiver:
    """Receives the server's spans over OTLP/HTTP on loopback. Creating it takes the port.

    It keeps only names, times and the known attributes of a call, so it stores no prompt. Few runs use it, so it
    imports the HTTP server and the span formats itself.
    """

    def __init__(self, port: int) -> None:
        from trilemma.net.sockets import listen

        self._listener = listen("127.0.0.1", port, "--otlp-port")
        self._url = f"http://127.0.0.1:{port}"
        self._span_count = 0
        self._errors: list[str] = []

    @contextlib.contextmanager
    def running(self, folder: Path, manifest: Manifest) -> Iterator[None]:
        """Stores the spans that arrive in the run's folder, and warns at the end if some or all are missing."""
        from trilemma.net.server import serve_in_thread

        try:
            file = (folder / SPANS_FILE).open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write {folder / SPANS_FILE}: {error.strerror}") from None
        with file, serve_in_thread(self._listener, lambda request: self._handle(request, file)):
            yield
        if self._errors:
            batches = "1 batch" if len(self._errors) == 1 else f"{len(self._errors):,} batches"
            message = f"{batches} of spans could not be kept: {self._errors[0]}."
            manifest.notices.append(Notice("spans_missing", message))
        elif not self._span_count:
            manifest.notices.append(Notice("spans_missing", self._no_span_advice(manifest.engine)))

    def _handle(self, request: "HttpRequest", file: IO[bytes]) -> None:
        """Answers one export. A server sends its metrics and logs here too, and those are accepted and dropped."""
        if request.method != "POST" or not request.path.endswith(("/v1/traces", "/v1/metrics", "/v1/logs")):
            request.respond(404, _PLAIN_TEXT, b"POST spans to /v1/traces")
            return
        is_json = "json" in request.headers.get("content-type", "")
        try:
            if request.path.endswith("/v1/traces"):
                self._store_spans(request, file, is_json=is_json)
        except (ValueError, OverflowError, RecursionError, NetError, OSError) as error:
            self._errors.append(str(error)[:200])
            request.respond(400, _PLAIN_TEXT, self._errors[-1].encode(errors="replace"))
            return
        if is_json:
            request.respond(200, {"content-type": "application/json"}, b"{}")
        else:
            request.respond(200, {"content-type": "application/x-protobuf"}, b"")

    def _store_spans(self, request: "HttpRequest", file: IO[bytes], *, is_json: bool) -> None:
        from trilemma.net.server import DEFAULT_MAX_BODY
        from trilemma.traces.formats import decode_json_spans, decode_protobuf_spans, encode_otlp_json
        from trilemma.traces.spans import KNOWN_ATTRIBUTES

        body = request.body
        if request.headers.get("content-encoding") in ("gzip", "deflate"):
            body = Inflater().inflate(body, DEFAULT_MAX_BODY)
            if len(body) > DEFAULT_MAX_BODY:
                raise ValueError(f"it unpacks to over {DEFAULT_MAX_BODY // 10**6} MB")
        decode = decode_json_spans if is_json else decode_protobuf_spans
        spans = list(itertools.chain.from_iterable(decode(body, KNOWN_ATTRIBUTES)))
        by_service = itertools.groupby(spans, lambda span: span.service)
        file.write(b"".join(encode_otlp_json(list(service_spans)) for _, service_spans in by_service))
        self._span_count += len(spans)

    def _no_span_advice(self, engine: EngineInfo | None) -> str:
        """Returns how to export spans. vLLM and SGLang ignore OpenTelemetry's general variables, and add no path."""
        protocol = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"
        traces_url = f"{self._url}/v1/traces"
        name = engine.name if engine else None
        if name in _TRACING_FLAGS:
            advice = f"Start {name} with {_TRACING_FLAGS[name]} {traces_url}, and with {protocol} in its environment"
        else:
            advice = (
                f"Give the server OTEL_EXPORTER_OTLP_ENDPOINT={self._url} and {protocol}. vLLM and SGLang take the "
                f"address as --otlp-traces-endpoint {traces_url}, and SGLang needs --enable-trace too"
            )
        return f"No span arrived. {advice}; gRPC is not received."
