"""Flags over trilemma.toml over defaults, parsed and checked together."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trilemma.errors import InputError
from trilemma.jobs.config import Entries, read_config
from trilemma.jobs.extras import secrets_in
from trilemma.jobs.options import BY_KEY, Shape
from trilemma.records.manifest import Window
from trilemma.workload.traffic import Traffic

Notify = Callable[[str], None]

# A flag from one side sets aside what the file says on the other.
_RIVALS = (
    (("rate", "arrival", "max_in_flight"), ("concurrency",)),
    (("duration",), ("requests",)),
    (("price_input", "price_output", "price_cached"), ("price_provider",)),
)
_SECRET_BEARING = ("api_key_env", "headers")
_ADDED_UP = ("headers", "body")


class Settings:
    def __init__(self, flags: Mapping[str, list[str]], config: Path | None = None, notify: Notify = print) -> None:
        given: Entries = {key: (BY_KEY[key].flag, texts) for key, texts in flags.items()}
        filed = read_config(config) if config else {}
        flag_values, file_values = _parsed(given), _parsed(filed)
        for sides in _RIVALS:
            for ours, theirs in (sides, sides[::-1]):
                if any(key in given for key in ours):
                    file_values = {key: value for key, value in file_values.items() if key not in theirs}
        elsewhere = "url" in given and "url" in filed and flag_values["url"].origin != file_values["url"].origin
        if elsewhere and _drop_secrets(file_values):
            notify(f"The key and headers in {config} are for another server, and are not sent to this one.")
        self._values = file_values | flag_values
        self._places = {key: (filed | given)[key][0] for key in self._values}
        for key in _ADDED_UP:
            self._values[key] = file_values.get(key, []) + flag_values.get(key, [])
        self._check()

    def __getitem__(self, key: str) -> Any:
        option = BY_KEY[key]
        if key in self._values:
            return self._values[key]
        return [] if option.shape is Shape.MANY else option.default and option.parse(option.default)

    def place(self, key: str) -> str:
        return self._places.get(key, BY_KEY[key].flag)

    def traffic(self) -> Traffic:
        return Traffic(
            rate=self["rate"],
            arrival=self["arrival"],
            concurrency=None if self["rate"] else self["concurrency"] or 1,
            max_in_flight=self["max_in_flight"],
            window=Window(self["warmup"], None if self["requests"] else self["duration"], self["requests"]),
            input_tokens=self["input_tokens"],
            output_tokens=self["output_tokens"],
            seed=self["seed"],
        )

    def _check(self) -> None:
        places = self._places
        for sides in _RIVALS:
            one, other = (next((places[key] for key in side if key in places), None) for side in sides)
            if one and other:
                raise InputError(f"{one} and {other} exclude each other; remove one")
        for key, needed in (
            *(("arrival", "rate"), ("max_in_flight", "rate"), ("price_cached", "price_input")),
            *(("price_input", "price_output"), ("price_output", "price_input")),
        ):
            if key in places and needed not in places:
                raise InputError(f"{places[key]} needs {BY_KEY[needed].flag} too")


def _drop_secrets(values: dict[str, Any]) -> bool:
    dropped = [values.pop(key) for key in _SECRET_BEARING if key in values]
    for fields in values.get("body", ()):
        dropped += [fields.pop(name) for name in list(fields) if any(secrets_in({name: fields[name]}))]
    return bool(dropped)


def _parsed(entries: Entries) -> dict[str, Any]:
    values = {}
    for key, (place, texts) in entries.items():
        option = BY_KEY[key]
        try:
            parsed = [option.parse(text) for text in texts]
        except InputError as error:
            names_itself = place in ("URL", "--target")
            raise InputError(str(error) if names_itself else f"{place}: {error}") from None
        values[key] = parsed if option.shape is Shape.MANY else parsed[-1]
    return values
