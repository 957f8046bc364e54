"""Which column of a trace means what: Azure's, Mooncake's and BurstGPT's names, the usual others, or the user's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trilemma.errors import InputError, suggestion
from trilemma.tables.delimited import key_of
from trilemma.workload.rate_names import RateUnit

_TIMES = ("timestamp", "time", "arrivaltime", "arrivedat", "arrival", "starttime", "start", "ts", "datetime")
UNIT_WORDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("ms", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("us", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), "ns"),
    **dict.fromkeys(("min", "minute", "minutes"), "min"),
    **dict.fromkeys(("hour", "hours"), "h"),
}
KNOWN = {
    "time": (*(name + unit for unit in ("", *UNIT_WORDS) for name in _TIMES), "createdat", "created", "offset", "t"),
    "input": (
        *("contexttokens", "inputlength", "requesttokens", "inputtokens", "prompttokens", "numprefilltokens"),
        *("promptlength", "promptlen", "inputlen", "isl", "usageprompttokens", "usageinputtokens"),
    ),
    "output": (
        *("generatedtokens", "outputlength", "responsetokens", "outputtokens", "completiontokens"),
        *("numdecodetokens", "outputlen", "osl", "usagecompletiontokens", "usageoutputtokens"),
    ),
    "date": ("date", "day"),
    "blocks": ("hashids",),
    "segment": (),
}
SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86_400.0}
RATE_ROLES = ("rate", "input_total", "output_total")
# CloudWatch writes Label above its times.
RATE_TIMES = ("second", "seconds", "minute", "minutes", "hour", "hours", "timebucket", "bucket", "label")
MOONCAKE_BLOCK_TOKENS = 512
NONE = "none"


class Layout(NamedTuple):
    """What the user has said about a trace. `optional` roles have a setting to fall back on."""

    columns: Mapping[str, str] = {}
    time_unit: str | None = None
    date_order: str | None = None
    decimal: str | None = None
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    optional: tuple[str, ...] = ()
    rate_unit: RateUnit | None = None

    @property
    def says_rates(self) -> bool:
        """Whether the user has said that the file is a table of rates."""
        return self.rate_unit is not None or any(self.columns.get(role, NONE) != NONE for role in RATE_ROLES)

    def is_wanted(self, name: str) -> bool:
        return any(key_of(name) in self._keys(role) for role in KNOWN)

    def positions(self, names: Sequence[str]) -> dict[str, int]:
        keys, found = [key_of(name) for name in names], dict[str, int]()
        for role in KNOWN:
            matches = [position for position, key in enumerate(keys) if key in self._keys(role)]
            if role == "time" and not matches and role not in self.columns and "date" in keys:
                matches = [keys.index("date")]
            if len(matches) > 1 and role != "date":
                both = " and ".join(names[position] for position in matches[:2])
                raise InputError(f"{both} could each be the {role}; name one with --trace-columns {role}=NAME")
            spared = role in (*self.optional, "date", "blocks", "segment") and self.columns.get(role, NONE) == NONE
            if not matches and not spared:
                called = f"is called {self.columns[role]}" if role in self.columns else f"is known as the {role}"
                other = f", or give --{role}-tokens" * (role in ("input", "output"))
                raise InputError(
                    f"of {', '.join(names)[:200]}, no column {called}; name it with --trace-columns {role}=NAME{other}"
                )
            if matches:
                found[role] = matches[0]
        return found

    def _keys(self, role: str) -> tuple[str, ...]:
        named = self.columns.get(role)
        return KNOWN[role] if named is None else () if named == NONE else (key_of(named),)


def parse_columns(text: str) -> dict[str, str]:
    columns = {}
    for part in text.split(","):
        role, equals, name = (word.strip() for word in part.partition("="))
        if not equals or not (key_of(name) or (role, name) == ("rate", "*")):
            raise InputError(f"expected pairs such as 'time=ts,input=prompt_len', not {part[:60]!r}")
        if role not in (roles := [*KNOWN, *RATE_ROLES]):
            raise InputError(f"{role[:40]!r} is not something that a column can be; {suggestion(role, roles)}")
        columns[role] = name
    return columns
