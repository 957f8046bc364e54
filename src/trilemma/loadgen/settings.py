"""The settings of a measured run: the server, what is read beside the load, and how the run is carried out.

An error about a header or a body field never repeats its value, since that may be a key.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from trilemma import units
from trilemma.analysis.settings import AnalysisSettings, ComparisonSettings, ExecutorSettings, SloSettings
from trilemma.config import values
from trilemma.config.loading import NamedOverrides
from trilemma.config.schema import Option, Overrides, Section, Settings, all_fields, select_fields
from trilemma.config.values import (
    MAX_BODY_DEPTH,
    CommaList,
    Count,
    NamedValue,
    Number,
    Scope,
    ValueSource,
    ValueType,
    parse_header,
)
from trilemma.errors import InputError
from trilemma.files.text import FileLimits, TextFile, json_depth
from trilemma.net.url import Url
from trilemma.protocols.apis import APIS, ReplyPath, check_placeholders
from trilemma.records.record import requested_tier
from trilemma.workload.settings import TRACE_REPLAY, URL, GoldenSetSettings, TrafficSettings

API_KEY_VARIABLE = "TRILEMMA_API_KEY"
JUDGE_KEY_VARIABLE = "TRILEMMA_JUDGE_API_KEY"
_PER_VARIANT = Scope.RUN | Scope.VARIANT
_PER_SEGMENT_OR_VARIANT = Scope.RUN | Scope.SEGMENT | Scope.VARIANT
_TEMPLATE_LIMITS = FileLimits(file_bytes=10**6, row_bytes=10**6, rows=1)
_RAY_ADDRESS = re.compile(r"(?:ray://)?(?:[\w.-]{1,253}|\[[0-9a-fA-F:]+\]):(\d{1,5})", re.ASCII)

Notify = Callable[[str], None]  # shows the user a note or a warning


def _parse_body_fields(text: str) -> dict[str, Any]:
    """Parses a JSON object, or `FIELD=VALUE`."""
    try:
        text.encode()
    except UnicodeError:
        raise InputError("the text is not valid UTF-8") from None
    fields: dict[str, Any]
    if text.lstrip().startswith("{"):
        fields = _parse_body_value(text)
    else:
        name, equals, value = text.partition("=")
        if not equals or not name.strip():
            examples = """FIELD=VALUE such as temperature=0, or a JSON object such as '{"top_p": 0.9}'"""
            raise InputError(f"expected {examples}")
        fields = {name.strip(): _parse_body_value(value)}
    if json_depth(fields) > MAX_BODY_DEPTH:
        raise _too_deep_error()
    return fields


def _parse_body_value(text: str) -> Any:
    """Parses JSON. Text that does not start like an object, an array or a string may be a bare string."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise InputError(f"the value is not valid JSON ({error})") from None
        return text
    except RecursionError:
        raise _too_deep_error() from None


def _too_deep_error() -> InputError:
    return InputError(f"the value is nested more than {MAX_BODY_DEPTH} deep")


class RequestTemplate(NamedTuple):
    """The JSON body of a request to any service, and the file that it was read from, if any."""

    body: dict[str, Any] | list[Any]
    file: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "RequestTemplate":
        """Parses JSON, and checks its placeholders."""
        try:
            body = json.loads(text)
            json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
        except ValueError as error:
            hint = 'a placeholder needs quotes, as in "{{max_tokens}}"'
            raise InputError(f"it is not valid JSON ({error}); {hint}") from None
        except RecursionError:
            raise InputError(f"it is nested more than {MAX_BODY_DEPTH} deep") from None
        if not isinstance(body, dict | list) or json_depth(body) > MAX_BODY_DEPTH:
            raise InputError(f"expected a JSON object or array, nested at most {MAX_BODY_DEPTH} deep")
        check_placeholders(body)
        return cls(body)


class _RequestTemplateType(ValueType[RequestTemplate]):
    """JSON text, a table, or the name of a file that holds the JSON."""

    def read(self, value: object, source: ValueSource) -> RequestTemplate:
        """Returns the template, and reads its file if it has one."""
        if isinstance(value, dict | list):
            return self.parse(_as_json(value))
        text = values.as_text(value)
        if text.lstrip().startswith(("{", "[")):
            return self.parse(text)
        path = values.PATH.read(value, source)
        template = self.parse("".join(TextFile(path, _TEMPLATE_LIMITS).chunks()))
        return template._replace(file=path)


class _BodyFieldsType(ValueType[dict[str, Any]]):
    """FIELD=VALUE, a JSON object, or a table."""

    def read(self, value: object, source: ValueSource) -> dict[str, Any]:
        """Returns the fields as they will be sent, so a date in a table becomes text."""
        if isinstance(value, Mapping):
            return self.parse(_as_json(value))
        return super().read(value, source)


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, default=str)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"it cannot be sent as JSON: {error}") from None


def _parse_ray_address(text: str) -> str:
    match = _RAY_ADDRESS.fullmatch(text)
    if text == "auto" or (match and 0 < int(match[1]) < 2**16):
        return text
    examples = "10.0.0.1:6379, ray://10.0.0.1:10001 or auto"
    raise InputError(f"expected a running cluster, such as {examples}, not {text[:60]!r}")


def _parse_gpus(text: str) -> list[int]:
    return [Count(0, 1023).parse(part) for part in text.split(",")]


_REPLY_PATH = ValueType("PATH", ReplyPath.parse)
_REPLY_CONDITION = ValueType("PATH=VALUE", ReplyPath.parse_condition)


class EndpointSettings(Settings, frozen=True):
    """The server that is measured, and how it is called."""

    section = Section("endpoint", "server", scopes=_PER_VARIANT)

    url: Annotated[
        Url | None,
        Option(
            URL,
            "The server's URL. It may end at the host, at /v1 or at the full route.",
            flag="URL",
            positional=True,
            example="http://localhost:8000",
            peer_flags=("--url", "--base-url", "--host", "--port", "--endpoint"),
        ),
    ] = None
    api: Annotated[
        str | None,
        Option(
            values.choice("API", *APIS),
            f"The API that the server speaks: {', '.join(APIS)}.",
            default="what the URL shows, else chat",
            example="chat",
            peer_flags=("--backend", "--endpoint-type", "--llm-api", "--request-type"),
        ),
    ] = None
    model: Annotated[
        str | None,
        Option(
            values.NAME,
            "The model to ask for.",
            default="the one that the server lists",
            example="my-model",
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=("--model-names", "--served-model-name"),
        ),
    ] = None
    stream: Annotated[bool, Option(values.SWITCH, "Ask for streamed replies.", peer_flags=("--streaming",))] = True
    api_key_env: Annotated[
        str | None,
        Option(
            values.VARIABLE,
            "The environment variable that holds the API key.",
            default=f"{API_KEY_VARIABLE}, and on a provider's own host also its usual variable",
            example="MY_API_KEY",
            peer_flags=("--api-key",),
        ),
    ] = None
    headers: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            NamedValue("'NAME: VALUE'", parse_header, separator=": "),
            "Send this header too. ${VARIABLE} in its value is read from the environment.",
            flag="--header",
            example={"x-team": "search"},
            repeated=True,
            cumulative=True,
        ),
    ] = ()
    body: Annotated[
        tuple[dict[str, Any], ...],
        Option(
            _BodyFieldsType("FIELD=VALUE", _parse_body_fields),
            "Add this field, or a JSON object of fields, to each request. The value null takes a field out.",
            example={"temperature": 0},
            repeated=True,
            cumulative=True,
            scopes=_PER_SEGMENT_OR_VARIANT,
            peer_flags=("--extra-inputs", "--extra-body", "--extra-request-body", "--temperature", "--top-p"),
        ),
    ] = ()
    ignore_eos: Annotated[
        bool, Option(values.SWITCH, "Make the model write up to the length limit. Hosted APIs refuse this.")
    ] = False
    length_field: Annotated[
        str | None,
        Option(
            ValueType("FIELD", values.parse_name),
            "The field of the request that limits the output.",
            default="the API's own, or max_completion_tokens for OpenAI and Azure",
            example="max_tokens",
        ),
    ] = None
    ca: Annotated[
        Path | None, Option(values.PATH, "Trust these PEM certificates in place of the system's.", example="ca.pem")
    ] = None
    timeout_s: Annotated[
        float, Option(values.DURATION, "The time limit for a whole request.", peer_flags=("--request-timeout-seconds",))
    ] = 600.0
    retries: Annotated[
        int,
        Option(
            Count(0, 100), "How many times to retry a request that fails before any output. Retries count in latency."
        ),
    ] = 0
    max_reply: Annotated[
        int,
        Option(values.byte_size(1000, 10**10, "a size from 1kB to 10GB"), "A larger reply is cut off, and fails."),
    ] = 64 * 10**6


class TemplateSettings(Settings, frozen=True):
    """The request and the reply of a service that speaks none of the known APIs."""

    section = Section("template", "any other service", scopes=_PER_VARIANT)

    request: Annotated[
        RequestTemplate | None,
        Option(
            _RequestTemplateType("JSON", RequestTemplate.parse),
            "The service's request body, or a file that holds it, with {{prompt}} in a string.",
            name="request_template",
            example={"question": "{{prompt}}"},
        ),
    ] = None
    reply_text: Annotated[
        ReplyPath | None,
        Option(_REPLY_PATH, "Where the output is in the reply, or in each event.", example="choices[0].text"),
    ] = None
    reply_when: Annotated[
        ReplyPath | None,
        Option(
            _REPLY_CONDITION,
            "Only events that match this hold output. The path @event is an event's name.",
            example="type=token",
        ),
    ] = None
    reply_done: Annotated[
        ReplyPath | None,
        Option(_REPLY_CONDITION, "What marks the end, so that a stream that is cut off fails.", example="done=true"),
    ] = None
    reply_error: Annotated[
        ReplyPath | None,
        Option(_REPLY_CONDITION, "What marks an error.", default="a field called error", example="status=failed"),
    ] = None
    reply_input_tokens: Annotated[
        ReplyPath | None, Option(_REPLY_PATH, "Where the count of input tokens is.", example="usage.input")
    ] = None
    reply_output_tokens: Annotated[
        ReplyPath | None, Option(_REPLY_PATH, "Where the count of output tokens is.", example="usage.output")
    ] = None

    def validate(self) -> None:
        """Refuses a reply's paths without a request, and a request without the path of the output."""
        self.require(all_fields(TemplateSettings), needs=[TemplateSettings.request])
        self.require([TemplateSettings.request], needs=[TemplateSettings.reply_text])


class WatchSettings(Settings, frozen=True):
    """What is read from the server and from this machine beside the load."""

    section = Section("watch", "readings beside the load")

    ask_server: Annotated[
        bool, Option(values.SWITCH, "Read a self-hosted engine's metrics and settings.", scopes=_PER_VARIANT)
    ] = True
    metrics: Annotated[
        Url | None,
        Option(
            URL,
            "Scrape the server's Prometheus metrics from this URL, in place of its /metrics.",
            example="http://localhost:8000/metrics",
            scopes=_PER_VARIANT,
            peer_flags=("--server-metrics", "--server-metrics-url"),
        ),
    ] = None
    process: Annotated[
        str | None,
        Option(
            ValueType("NAME|ID", values.parse_name),
            "Read the CPU time, memory and GPU use of this local process and its children.",
            example="llama-server",
            scopes=_PER_VARIANT,
        ),
    ] = None
    gpus: Annotated[
        list[int] | None,
        Option(
            CommaList("N,N,...", _parse_gpus),
            "Read the use and the power of these GPUs.",
            default="those that the process runs on",
            example=[0, 1],
            scopes=_PER_VARIANT,
            peer_flags=("--gpu-telemetry",),
        ),
    ] = None
    every_s: Annotated[
        float,
        Option(
            values.Duration(0.1, 3600, "a time from 100ms to 1h"),
            "How often the metrics and the process are read.",
            name="watch_every",
        ),
    ] = 0.5
    cold_starts: Annotated[
        int | None,
        Option(Count(1, 1000), "After the load, send this many single requests, each after an idle period.", example=5),
    ] = None
    idle_s: Annotated[
        float | None,
        Option(
            values.DURATION,
            "The idle period before each cold start. Make it longer than the server keeps a model loaded.",
            example="6m",
        ),
    ] = None

    def validate(self) -> None:
        """Refuses cold starts without an idle period, and the reverse."""
        self.require([WatchSettings.cold_starts], needs=[WatchSettings.idle_s])
        self.require([WatchSettings.idle_s], needs=[WatchSettings.cold_starts])


class RunTracingSettings(Settings, frozen=True):
    """How a run joins the server's OpenTelemetry traces."""

    section = Section("tracing", "tracing")

    traceparent: Annotated[bool, Option(values.SWITCH, "Send each request as a sampled W3C trace.")] = True
    otlp_port: Annotated[
        int | None,
        Option(
            Count(1, 65535, "PORT"),
            "Receive the server's spans over OTLP/HTTP on this port of 127.0.0.1, and keep them with the run.",
            example=4318,
        ),
    ] = None
    otlp_wait_s: Annotated[float, Option(values.DELAY, "How long to wait after the load for the last spans.")] = 6.0

    def validate(self) -> None:
        """Refuses a wait for spans that nothing receives."""
        self.require([RunTracingSettings.otlp_wait_s], needs=[RunTracingSettings.otlp_port])


class ExecutionSettings(Settings, frozen=True):
    """How a run is carried out and stored."""

    section = Section("run", "the run")

    label: Annotated[
        str | None, Option(values.TEXT, "A name for the run in reports, such as a commit.", example="nightly")
    ] = None
    keep_text: Annotated[
        bool, Option(values.SWITCH, "Store prompts and answers in the run's folder.", peer_flags=("--save-detailed",))
    ] = False
    max_spend: Annotated[
        float | None,
        Option(
            Number("USD", units.parse_usd, 1e-12, 1e12, "an amount above 0"),
            "Stop before the run costs more than this.",
            example="5usd",
        ),
    ] = None
    workers: Annotated[
        int | None,
        Option(
            Count(1, 1024),
            "The number of worker processes that send the load.",
            default="as many as the load needs",
            example=2,
            peer_flags=("--workers-max", "--max-workers"),
        ),
    ] = None
    ray: Annotated[
        str | None,
        Option(
            ValueType("ADDRESS", _parse_ray_address),
            "Do the work on this Ray cluster: HOST:PORT, ray://HOST:PORT or auto.",
            example="10.0.0.1:6379",
        ),
    ] = None
    timestamps: Annotated[
        str,
        Option(
            values.choice("SOURCE", "kernel", "clock"),
            "What times the replies: kernel uses receive timestamps where there are any, and clock never does.",
        ),
    ] = "kernel"
    bench_budget_s: Annotated[
        float | None,
        Option(
            values.DURATION,
            "The longest that `bench` sends for while it waits for its targets to be decided.",
            default="10m",
            example="10m",
            section="bench",
            key="budget",
        ),
    ] = None
    budget_s: Annotated[
        float | None,
        Option(
            values.DURATION,
            "The time limit for a sweep. As a flag, it also limits a run that goes on until its targets are decided.",
            default="up to 10m",
            example="10m",
            section="sweep",
        ),
    ] = None


class RunSettings(AnalysisSettings, frozen=True):
    """All the settings of one measured run, or of one variant in a live comparison."""

    section = Section(title="variants")

    endpoint: EndpointSettings = EndpointSettings()
    template: TemplateSettings = TemplateSettings()
    watch: WatchSettings = WatchSettings()
    tracing: RunTracingSettings = RunTracingSettings()
    run: ExecutionSettings = ExecutionSettings()
    variant_overrides: Annotated[
        tuple[Overrides, ...],
        Option(
            NamedOverrides(Scope.VARIANT),
            "An endpoint or a form of request to compare live, such as 'small model=8b'.",
            name="variants",
            flag="--variant",
            key="variants",
            repeated=True,
        ),
    ] = ()
    # Where the API key is looked for if no setting names a variable. It is None for a server that must not get it.
    default_key_variable: str | None = API_KEY_VARIABLE

    def requested_service_tier(self) -> str | None:
        """Returns the service tier that the body fields ask for. The last one to name a tier counts."""
        for fields in reversed(self.endpoint.body):
            if tier := requested_tier(fields):
                return tier
        return None


BENCH_FIELDS = select_fields(
    SloSettings,
    EndpointSettings,
    RunSettings,
    without=[ComparisonSettings, RunSettings.variant_overrides, ExecutionSettings.bench_budget_s],
)
# The settings that have an effect only when requests go to a real server.
SERVER_FIELDS = select_fields(
    EndpointSettings,
    TemplateSettings,
    WatchSettings,
    ExecutorSettings,
    RunTracingSettings,
    ExecutionSettings,
    GoldenSetSettings,
    without=[ExecutionSettings.bench_budget_s, ExecutionSettings.budget_s],
)
# A live comparison needs a steady load and judges no target, so it ignores these in a file.
IGNORED_BY_COMPARISON = select_fields(
    TrafficSettings.stages,
    TrafficSettings.burst,
    *TRACE_REPLAY,
    WatchSettings.cold_starts,
    WatchSettings.idle_s,
    SloSettings.margin,
    SloSettings.declared,
    RunTracingSettings.otlp_port,
    RunTracingSettings.otlp_wait_s,
)
