"""What describes one setting, and the parsers that both tables of settings use."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trilemma import units
from trilemma.jobs.values import Shape, within

TABLES = ("segments", "variants", "pools", "tiers")  # each holds tables of settings by name
_MONTH = 31 * 24 * 3600
_FLAGS = {"url": "URL", "declared": "--declare", "compared": "--metric"} | {
    key: f"--{key[:-1]}" for key in ("targets", "headers", "outages", "techniques", *TABLES)
}
_FILE_KEYS = {"trace": "file", "request_template": "request", "golden": "file", "compared": "metrics"}
_FILE_KEYS |= {"autoscale": "rule", "ladder": "steps", "techniques": "use"}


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
        return _FLAGS.get(self.key, f"--{self.key.replace('_', '-')}")

    @property
    def file_key(self) -> str:
        return _FILE_KEYS.get(self.key, self.key.removeprefix(f"{self.section.removesuffix('s')}_"))


parse_span = within(units.parse_seconds, 1e-3, _MONTH, "a time from 1ms to 744h")
parse_delay = within(units.parse_seconds, 0, _MONTH, "a time from 0 to 744h")
parse_request_rate = within(units.parse_rate, 1e-5, 1e6, "a rate above 0, up to 1M a second")
parse_hourly = within(units.parse_usd, 0, 1e9, "dollars an hour")
