"""The settings for the prices of tokens and for the monthly bill."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Annotated, NamedTuple

from trilemma import units
from trilemma.config import values
from trilemma.config.schema import Option, Section, Setting, Settings
from trilemma.config.values import USD_PER_MILLION_TOKENS, Count, NamedValue, Number, Scope, ValueType
from trilemma.errors import InputError
from trilemma.records.manifest import Charge
from trilemma.records.record import STANDARD_TIER, normalize_tier

MAX_REPLICAS = 10_000
_MAX_TIER_FACTOR = 1000
_PERIODS_IN_A_MONTH = {
    "month": 1.0,
    "mo": 1.0,
    "year": 1 / 12,
    "day": units.MONTH_S / 3600 / 24,
    "hour": units.MONTH_S / 3600,
    "h": units.MONTH_S / 3600,
}
_NAMED_AMOUNT = re.compile(r"\s*([\w.:/@-]{1,100})\s*=\s*(\S.*?)\s*", re.ASCII)
_PER_REPLICA_GROUP = Scope.RUN | Scope.VARIANT | Scope.POOL | Scope.TIER


class StatedTokenPrices(NamedTuple):
    """Dollars per million tokens of each kind, as the user wrote them."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None

    @classmethod
    def parse(cls, pairs: Sequence[str], expected: str) -> "StatedTokenPrices":
        """Parses words such as `input=3` and `output=15`."""
        texts = {}
        for pair in pairs:
            kind, _, usd = pair.partition("=")
            texts[kind.replace("-", "_")] = usd
        if not {"input", "output"} <= set(texts) <= set(cls._fields):
            raise InputError(f"expected {expected}, with cached, cache-write and reasoning if they differ")
        return cls(**{kind: units.parse_usd(usd) for kind, usd in texts.items()})


def parse_long_context_prices(text: str) -> tuple[int, StatedTokenPrices]:
    """Parses the input length above which other prices apply, and those prices."""
    length, *pairs = text.split() or [""]
    prices = StatedTokenPrices.parse(pairs, "a length and its prices, such as '200k input=6 output=22.5'")
    return units.parse_count(length), prices


def parse_model_prices(text: str) -> tuple[str, StatedTokenPrices]:
    """Parses a model's name and its prices."""
    model, *pairs = text.split() or [""]
    return model, StatedTokenPrices.parse(pairs, "a model and its prices, such as 'my-8b input=0.1 output=0.4'")


def parse_tier_factor(text: str) -> tuple[str, float]:
    """Parses a service tier, and its price as a multiple of the standard tier's."""
    match = _NAMED_AMOUNT.fullmatch(text)
    tier = normalize_tier(match[1]) if match else None
    if match is None or tier is None:
        raise InputError(f"expected a tier and its factor, such as priority=2 or flex=0.5, not {text[:60]!r}")
    if tier == STANDARD_TIER:
        raise InputError("the prices of tokens are those of the standard tier, so it takes no factor")
    factor = units.parse_factor(match[2])
    if factor > _MAX_TIER_FACTOR:
        raise InputError(f"expected a factor of up to {_MAX_TIER_FACTOR:,}")
    return tier, factor


def parse_usage_price(text: str) -> tuple[str, float]:
    """Parses the name of something that a reply counts beside its tokens, and its price."""
    match = _NAMED_AMOUNT.fullmatch(text)
    if match is None:
        raise InputError(f"expected a name and its price, such as web_searches=0.01, not {text[:60]!r}")
    usd = units.parse_usd(match[2])
    if usd > 1e9:
        raise InputError("expected a price of up to a billion dollars")
    return match[1], usd


def parse_charge(text: str) -> Charge:
    """Parses a further cost such as `storage=200usd/month` into an amount a month or a request."""
    name, _, price = text.rpartition("=")
    amount, _, period = price.partition("/")
    period = period.strip().lower()
    if not name.strip() or period not in (*_PERIODS_IN_A_MONTH, "request"):
        expected = "a name and an amount a month, year, day, hour or request, such as storage=200usd/month"
        raise InputError(f"expected {expected}, not {text[:60]!r}")
    usd = units.parse_usd(amount)
    if usd > 1e12:
        raise InputError("expected an amount up to a trillion")
    name = values.parse_name(name.strip()[:64])
    if period == "request":
        return Charge(name, usd, "request")
    return Charge(name, usd * _PERIODS_IN_A_MONTH[period], "month")


def parse_price_date(text: str) -> float:
    """Parses a date into the Unix time of its noon in UTC."""
    error = InputError(f"expected a date from 2001 on, such as 2026-03-31, not {text[:60]!r}")
    try:
        day = date.fromisoformat(text.strip())
    except ValueError:
        raise error from None
    if not 2000 < day.year < 2200:
        raise error
    return datetime(day.year, day.month, day.day, 12, tzinfo=UTC).timestamp()


_AMOUNT = Number("N", units.parse_number, 1e-9, 1e15, "a number above 0")
_CHARGE = NamedValue("NAME=USD/PERIOD", parse_charge)


class PriceSettings(Settings, frozen=True):
    """What tokens cost: either the user's own prices, or a provider's list prices."""

    section = Section(
        "prices", "prices of tokens", prefix="price_", scopes=Scope.RUN | Scope.SEGMENT | Scope.VARIANT | Scope.POOL
    )

    input: Annotated[
        float | None,
        Option(
            USD_PER_MILLION_TOKENS,
            "The price of a million input tokens.",
            default="the list price, if the provider is known",
            example=3,
        ),
    ] = None
    output: Annotated[
        float | None, Option(USD_PER_MILLION_TOKENS, "The price of a million output tokens.", example=15)
    ] = None
    cached: Annotated[
        float | None,
        Option(
            USD_PER_MILLION_TOKENS,
            "The price of a million input tokens that are read from a cache.",
            default="the input price",
            example=0.3,
        ),
    ] = None
    cache_write: Annotated[
        float | None,
        Option(
            USD_PER_MILLION_TOKENS,
            "The price of a million input tokens that are written to a cache.",
            default="the input price",
            example=3.75,
        ),
    ] = None
    reasoning: Annotated[
        float | None,
        Option(
            USD_PER_MILLION_TOKENS, "The price of a million reasoning tokens.", default="the output price", example=15
        ),
    ] = None
    above: Annotated[
        tuple[tuple[int, StatedTokenPrices], ...],
        Option(
            ValueType("'N input=USD output=USD'", parse_long_context_prices),
            "The prices for the whole of a request that has more than N input tokens.",
            example=["200k input=6 output=22.5"],
            repeated=True,
        ),
    ] = ()
    provider: Annotated[
        str | None, Option(values.NAME, "Use this provider's list prices, whatever the URL is.", example="openai")
    ] = None
    model: Annotated[
        str | None,
        Option(values.NAME, "Use this model's list prices.", default="the model that is called", example="gpt-4o-mini"),
    ] = None
    tier: Annotated[
        str | None,
        Option(
            values.choice("TIER", "batch", "flex", "priority", "default"),
            "Use the list prices of this service tier: batch, flex, priority or default.",
            default="the tier that served each request",
            example="batch",
        ),
    ] = None
    date: Annotated[
        float | None,
        Option(
            ValueType("DATE", parse_price_date),
            "Use the list prices of this day.",
            default="the day of each request",
            example="2026-03-31",
        ),
    ] = None
    tier_factor: Annotated[
        tuple[tuple[str, float], ...],
        Option(
            ValueType("TIER=FACTOR", parse_tier_factor),
            "What tokens cost in a service tier that a reply names, as a multiple of their standard price.",
            example=["priority=2"],
            repeated=True,
        ),
    ] = ()
    usage: Annotated[
        tuple[tuple[str, float], ...],
        Option(
            ValueType("NAME=USD", parse_usage_price),
            "The price of one tool call, or of a million tokens of another kind, such as audio.",
            example=["web_searches=0.01"],
            repeated=True,
        ),
    ] = ()
    discount: Annotated[float, Option(values.SHARE, "Take this discount off every token price.")] = 0.0

    def validate(self) -> None:
        """Refuses other prices of tokens without the input price."""
        self.require(STATED_PRICES, needs=[PriceSettings.input])


STATED_PRICES: list[Setting] = [
    PriceSettings.input,
    PriceSettings.output,
    PriceSettings.cached,
    PriceSettings.cache_write,
    PriceSettings.reasoning,
    PriceSettings.above,
]
LIST_PRICE_CHOICES: list[Setting] = [
    PriceSettings.provider,
    PriceSettings.model,
    PriceSettings.tier,
    PriceSettings.date,
]


class BillSettings(Settings, frozen=True):
    """What a month of the traffic costs beside its tokens, and how much traffic a month has."""

    section = Section("bill", "the monthly bill", scopes=Scope.RUN | Scope.VARIANT)

    replicas: Annotated[
        int | None,
        Option(
            Count(1, MAX_REPLICAS),
            "The number of replicas that share the load.",
            default="1",
            example=4,
            section="fleet",
            scopes=_PER_REPLICA_GROUP,
        ),
    ] = None
    price_replica_hour: Annotated[
        float | None,
        Option(
            values.USD_PER_HOUR,
            "What one replica costs an hour.",
            example=2.5,
            section="fleet",
            scopes=_PER_REPLICA_GROUP,
        ),
    ] = None
    monthly_requests: Annotated[
        float | None,
        Option(_AMOUNT, "The number of requests in a month.", default="a month of this load", example="30M"),
    ] = None
    utilisation: Annotated[
        float,
        Option(values.POSITIVE_SHARE, "The share of the month that has traffic. Replicas are idle for the rest."),
    ] = 1.0
    pay_for: Annotated[
        str | None,
        Option(
            values.choice("WHAT", "tokens", "replicas"),
            "Whether you pay for tokens or for replicas. The other is shown as the alternative.",
            default="replicas if they have a price, unless the server is a provider's",
            example="replicas",
        ),
    ] = None
    replica_rate: Annotated[
        float | None,
        Option(values.REQUEST_RATE, "The requests a second that one replica can serve, as a sweep finds.", example=12),
    ] = None
    price_kwh: Annotated[
        float | None,
        Option(
            Number("USD", units.parse_usd, 0, 1e6, "dollars a kWh"),
            "The price of a kWh, if a replica's hourly price does not include energy.",
            example=0.15,
        ),
    ] = None
    replica_watts: Annotated[
        float | None,
        Option(_AMOUNT, "The power that one replica draws.", default="as read with --gpus or --process", example=900),
    ] = None
    pue: Annotated[
        float,
        Option(
            Number("X", units.parse_number, 1, 10, "a factor from 1 to 10"),
            "The data center's power usage effectiveness, which multiplies a replica's power.",
        ),
    ] = 1.0
    indirect: Annotated[
        tuple[Charge, ...],
        Option(
            _CHARGE,
            "A further cost for each month, year, day, hour or request.",
            example=["monitoring=300usd/month"],
            repeated=True,
        ),
    ] = ()
    hosting_cost: Annotated[
        tuple[Charge, ...],
        Option(
            _CHARGE,
            "A further cost that you have only if you run replicas yourself.",
            example=["upkeep=3000usd/month"],
            repeated=True,
        ),
    ] = ()
