"""What a reply says about its own bill, beyond the counts of tokens that every record has."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

STANDARD = "standard"
REGION_PREFIX = "geo-"

# Parts of the input, output, cached or written tokens that may have a price of their own.
INPUT_AUDIO = "input_audio_tokens"
INPUT_IMAGE = "input_image_tokens"
INPUT_VIDEO = "input_video_tokens"
CACHED_AUDIO = "cached_audio_tokens"
CACHED_IMAGE = "cached_image_tokens"
CACHED_VIDEO = "cached_video_tokens"
OUTPUT_AUDIO = "output_audio_tokens"
OUTPUT_IMAGE = "output_image_tokens"
OUTPUT_VIDEO = "output_video_tokens"
CACHE_WRITE_1H = "cache_write_1h_tokens"
CACHE_WRITE_12H = "cache_write_12h_tokens"

# These come on top of the tokens.
WEB_SEARCHES = "web_searches"
FILE_SEARCHES = "file_searches"
CODE_EXECUTIONS = "code_executions"
CITATION_TOKENS = "citation_tokens"

_LONGEST_NAME = 100
_ODD_CHARACTERS = re.compile(r"[^\w.:/@-]", re.ASCII)
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class Iteration(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One of several calls that a provider made for one request. `model` is set where it is not the reply's."""

    model: str | None = None
    input_tokens: _Count = 0
    output_tokens: _Count = 0
    cached_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    reasoning_tokens: _Count = 0
    cache_write_1h_tokens: _Count = 0


class Billing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """`tiers` names the service tier, the speed and the region. `usd` is a charge that the reply stated.

    `units` are counts that we know, and `unknown` are usage fields that we do not. Where there are `iterations`, they
    are billed in place of the record's own tokens.
    """

    model: str | None = None
    tiers: tuple[str, ...] = ()
    units: dict[str, _Amount] | None = None
    unknown: dict[str, _Amount] | None = None
    iterations: tuple[Iteration, ...] = ()
    usd: _Amount | None = None

    @property
    def names_a_tier(self) -> bool:
        return any(not name.startswith(REGION_PREFIX) for name in self.tiers)


NO_BILLING = Billing()

_TIER_SPELLINGS = {
    "default": STANDARD,
    "on_demand": STANDARD,
    "standard_only": STANDARD,
    "on_demand_priority": "priority",
    "on_demand_flex": "flex",
    "on_demand_offpeak": "offpeak",
    "provisioned_throughput": "provisioned",
}
_NO_TIER = ("", "auto", "unspecified", "traffic_type_unspecified", "service_tier_unspecified")


def tier_name(spelled: object) -> str | None:
    """Returns our name for a tier or speed as an API spells it. None if the value leaves the choice open."""
    if not isinstance(spelled, str) or spelled.lower() in _NO_TIER:
        return None
    return _TIER_SPELLINGS.get(spelled.lower()) or plain_name(spelled.lower())


def tier_asked_in(body: Mapping[str, Any]) -> str | None:
    """Returns the tier or speed that a request's body asks for, in any of the APIs."""
    names = []
    for field in ("speed", "service_tier", "serviceTier"):
        value = body.get(field)
        if name := tier_name(value.get("type") if isinstance(value, dict) else value):
            names.append(name)
    return next((name for name in names if name != STANDARD), STANDARD) if names else None


def merged(billings: Sequence[Billing]) -> Billing | None:
    """Sums the units of a request's several calls. The tier is the last one's."""
    units = Counter[str]()
    unknown = Counter[str]()
    for billing in billings:
        units.update(billing.units or {})
        unknown.update(billing.unknown or {})
    tiers = billings[-1].tiers if billings else ()
    total = Billing(tiers=tiers, units=dict(units) or None, unknown=dict(unknown) or None)
    return None if total == NO_BILLING else total


def plain_name(text: str) -> str:
    """Makes a name from a reply fit for a record, a log line and a metric's label."""
    return _ODD_CHARACTERS.sub("_", text[:_LONGEST_NAME])
