"""Every setting of a run, once. Flags, trilemma.toml, its commented template and --help all come from this table."""

from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from trilemma import units
from trilemma.errors import InputError, suggestion
from trilemma.jobs.extras import parse_fields, parse_header
from trilemma.judge.targets import Target
from trilemma.net.url import Url
from trilemma.wire.apis import APIS
from trilemma.workload.arrivals import Arrival
from trilemma.workload.lengths import Lengths

_MONTH = 31 * 24 * 3600


class Shape(Enum):
    ONE = auto()
    MANY = auto()
    SWITCH = auto()


class Option(NamedTuple):
    section: str
    key: str
    metavar: str
    parse: Callable[[str], Any]
    help: str
    default: str | None = None
    example: str | None = None  # as TOML, where the default is no example
    shape: Shape = Shape.ONE

    @property
    def flag(self) -> str:
        singular = {"url": "URL", "targets": "--target", "headers": "--header"}
        return singular.get(self.key, f"--{self.key.replace('_', '-')}")

    @property
    def file_key(self) -> str:
        return self.key.removeprefix("price_")


def within(parse: Callable[[str], float], low: float, high: float, wording: str) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if not low <= (value := parse(text)) <= high:
            raise InputError(f"expected {wording}, not {text[:60]!r}")
        return value

    return checked


def count_within(low: int, high: int) -> Callable[[str], float]:
    return within(units.parse_count, low, high, f"a number from {low:,} to {high:,}")


def one_of(*choices: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if text not in choices:
            raise InputError(f"{text[:60]!r} is unknown; {suggestion(text, choices)}")
        return text

    return checked


def parse_name(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise InputError("expected a name that is not empty and holds only printable characters")
    return text


def parse_path(text: str) -> Path:
    try:
        return Path(parse_name(text)).expanduser()
    except RuntimeError:
        return Path(text)


def _parse_switch(text: str) -> bool:
    return one_of("true", "false")(text) == "true"


parse_span = within(units.parse_seconds, 1e-3, _MONTH, "a time from 1ms to 744h")
_warmup = within(units.parse_seconds, 0, _MONTH, "a time from 0 to 744h")
_rate = within(units.parse_rate, 1e-5, 1e6, "a rate above 0, up to 1M a second")
_price = within(units.parse_usd, 0, 1e9, "dollars per million tokens")
_spend = within(units.parse_usd, 1e-12, 1e12, "an amount above 0")
_size = within(units.parse_bytes, 1000, 10**10, "a size from 1kB to 10GB")
_MANY, _SWITCH = Shape.MANY, Shape.SWITCH

# fmt: off
OPTIONS = (
    Option("", "targets", "TARGET", Target.parse, "a limit to judge, such as 'ttft.p95<1.5s'; may be repeated",
           example='["ttft.p95<1.5s", "errors<1%"]', shape=_MANY),

    Option("endpoint", "url", "URL", Url.parse, "the server; it may end at the host, at /v1 or at the full route",
           example='"http://localhost:8000"'),
    Option("endpoint", "api", "API", one_of(*APIS), f"{' or '.join(APIS)} (default: by the URL, else chat)",
           example='"chat"'),
    Option("endpoint", "model", "NAME", parse_name, "the model (default: the one that the server lists)",
           example='"my-model"'),
    Option("endpoint", "stream", "", _parse_switch, "ask for streamed replies", "true", shape=_SWITCH),
    Option("endpoint", "api_key_env", "VARIABLE", str, "the environment variable with the key (default: "
           "TRILEMMA_API_KEY; for OpenAI and this machine also OPENAI_API_KEY)", example='"MY_API_KEY"'),
    Option("endpoint", "headers", "'NAME: VALUE'", parse_header, "an extra header; ${VARIABLE} is read from the "
           "environment; may be repeated", example='{ x-team = "search" }', shape=_MANY),
    Option("endpoint", "body", "FIELD=VALUE", parse_fields, "an extra body field, or a JSON object of them; null takes "
           "a field out; may be repeated", example="{ temperature = 0 }", shape=_MANY),
    Option("endpoint", "ignore_eos", "", _parse_switch, "ask the model to write on to the length limit; strict APIs "
           "refuse this", "false", shape=_SWITCH),
    Option("endpoint", "length_field", "FIELD", parse_name, "the body field that limits output (default: max_tokens; "
           "max_completion_tokens for OpenAI and Azure)", example='"max_tokens"'),
    Option("endpoint", "ca", "FILE", parse_path, "trust these PEM certificates in place of the system's",
           example='"ca.pem"'),
    Option("endpoint", "timeout", "TIME", parse_span, "the limit for a whole request", "600s"),
    Option("endpoint", "retries", "N", count_within(0, 100), "retries of a request that fails before any output; they "
           "count in its latency", "0"),
    Option("endpoint", "max_reply", "SIZE", _size, "a larger reply is cut, and fails", "64MB"),

    Option("traffic", "rate", "R", _rate, "open loop: requests a second, whatever the server does", example="20"),
    Option("traffic", "arrival", "PATTERN", Arrival.parse, "with a rate: poisson, constant or gamma:CV", "poisson"),
    Option("traffic", "max_in_flight", "N", count_within(1, 10**6), "with a rate: hold requests back above this many; "
           "the wait counts in latency", example="100"),
    Option("traffic", "concurrency", "N", count_within(1, 10**6), "closed loop: this many requests at a time "
           "(default without a rate: 1)", example="8"),
    Option("traffic", "duration", "TIME", parse_span, "measure for this long", "60s"),
    Option("traffic", "requests", "N", count_within(1, 10**9), "or measure this many requests", example="1000"),
    Option("traffic", "warmup", "TIME", _warmup, "load before measuring; 0 for none", "10s"),
    Option("traffic", "input_tokens", "N", Lengths.parse, "prompt length, or a range such as 100..300", "200"),
    Option("traffic", "output_tokens", "N", Lengths.parse, "reply length limit, or a range", "100"),
    Option("traffic", "seed", "N", units.parse_count, "fixes arrivals and lengths", "0"),

    Option("prices", "price_input", "USD", _price, "per million input tokens (default: a known provider's list price)",
           example="3"),
    Option("prices", "price_output", "USD", _price, "per million output tokens", example="15"),
    Option("prices", "price_cached", "USD", _price, "per million cached input tokens (default: the input price)",
           example="0.3"),
    Option("prices", "price_provider", "NAME", parse_name, "or use this provider's list prices, whatever the URL",
           example='"openai"'),

    Option("run", "max_spend", "USD", _spend, "stop before the run costs more than this", example='"5usd"'),
    Option("run", "workers", "N", count_within(1, 1024), "worker processes (default: as many as the load needs)",
           example="2"),
    Option("run", "timestamps", "SOURCE", one_of("kernel", "clock"), "kernel receive times where there are any, or "
           "always the clock", "kernel"),
)
# fmt: on
BY_KEY = {option.key: option for option in OPTIONS}
