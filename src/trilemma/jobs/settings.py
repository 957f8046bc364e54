"""Flags over trilemma.toml over defaults, parsed and checked together."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trilemma.errors import InputError
from trilemma.jobs.config import FileSetting, file_settings_in, read_config
from trilemma.jobs.extras import remove_secrets
from trilemma.jobs.keywords import Entries, part_option
from trilemma.jobs.option import TABLES
from trilemma.jobs.options import BY_KEY, OPTIONS, PART_OPTIONS
from trilemma.jobs.presets import PRESETS
from trilemma.jobs.values import Shape
from trilemma.records.disclosure import EXECUTOR, stated
from trilemma.records.manifest import Fact
from trilemma.workload.segments import MOST_SEGMENTS

Notify = Callable[[str], None]

_OF_A_TRACE = tuple(option.key for option in OPTIONS if option.section == "trace" and option.key != "decimal")
_OF_A_TEMPLATE = tuple(option.key for option in OPTIONS if option.section == "template")
_OF_A_GOLDEN_SET = tuple(option.key for option in OPTIONS if option.section == "golden")
_OWN_PRICES = ("price_input", "price_output", "price_cached", "price_cache_write", "price_reasoning", "price_above")
_LIST_PRICES = ("price_provider", "price_model", "price_tier", "price_date")
# A flag from one side sets aside what the file says on the other.
_RIVALS = (
    (("rate", "arrival", "max_in_flight", "stages", "burst", *_OF_A_TRACE), ("concurrency",)),
    (("rate", "arrival", "stages"), _OF_A_TRACE),
    (("rate", "duration", "requests"), ("stages",)),
    (("duration", "burst"), ("requests",)),
    (_OWN_PRICES, _LIST_PRICES),
)
_NEEDS = {
    "arrival": ("rate", "stages"),
    "burst": ("rate", "stages", "trace"),
    **dict.fromkeys(_OF_A_TRACE[1:], ("trace",)),
    **dict.fromkeys(_OF_A_TEMPLATE[1:], ("request_template",)),
    **dict.fromkeys(_OWN_PRICES[1:], ("price_input",)),
    "request_template": ("reply_text",),
    "max_in_flight": ("rate", "stages", "trace"),
    **dict.fromkeys(("judge_model", "judge_key_env", "judge_limit"), ("judge",)),
    "cold_starts": ("idle",),
    "idle": ("cold_starts",),
    "otlp_wait": ("otlp_port",),
    **dict.fromkeys(("output_weight", "cached_weight", "min_units", "unit_step", "price_unit_hour"), ("unit_tokens",)),
}
_NEEDS_IN_SOME_SEGMENT = {
    **dict.fromkeys(("prompt_column", "shuffle", "salt_prompts"), "prompts"),
    **dict.fromkeys(("golden_check", "golden_ignore_case", "scorer", "judge"), "golden"),
    "think_time": "turns",
    "tool_time": "calls",
    "tool_tokens": "calls",
}
_SECRET_BEARING = ("api_key_env", "headers")
_ADDED_UP = ("headers", "body")
_OPTIONS = {key: option for options in (BY_KEY, *PART_OPTIONS.values()) for key, option in options.items()}


class FoundConfig(NamedTuple):
    """A file that the user did not name. `require_approval` raises unless its settings may be used."""

    path: Path
    require_approval: Callable[["Settings", Sequence[FileSetting]], None]


Config = Path | FoundConfig | None


def from_flags(flags: Mapping[str, list[str]]) -> Entries:
    return {key: (BY_KEY[key].flag, list(texts)) for key, texts in flags.items()}


class Settings:
    """A run's. Each of its `segments` is one of these too, with the segment's own values over the run's."""

    key_variable: str | None = "TRILEMMA_API_KEY"  # where its server's key is looked for first

    def __init__(self, given: Entries, config: Config = None, notify: Notify = print) -> None:
        path = config.path if isinstance(config, FoundConfig) else config
        filed = read_config(path) if path else {}
        file_settings = list(file_settings_in(filed))
        flag_values, file_values = _parsed(given), _parsed(filed)
        elsewhere = "url" in given and "url" in filed and flag_values["url"].origin != file_values["url"].origin
        if elsewhere and (dropped := _drop_secrets(file_values)):
            notify(f"The keys and headers in {path} are for another server, and are not sent to this one: {dropped}.")
        if "judge" in given and "judge" in filed and flag_values["judge"].origin != file_values["judge"].origin:
            file_values.pop("judge_key_env", None)
        file_values, filed = _golden_as_prompts(file_values, filed)
        self.name: str | None = None
        self._values, self._places, self._own = (
            file_values,
            {key: filed[key][0] for key in file_values},
            set(file_values),
        )
        self._override(flag_values, given)
        self.segments = [self.for_segment(name, entries) for name, entries in self["segments"]]
        self._check_segments()
        if "targets" not in given or "segments" in given:  # --target replaces all of the file's, its segments' too
            self._take_segments_targets()
        if self["preset"]:
            self._values["targets"] = PRESETS[self["preset"]].under(self["targets"])
        if isinstance(config, FoundConfig):
            config.require_approval(self, file_settings)

    def __getitem__(self, key: str) -> Any:
        option = _OPTIONS[key]
        if key in self._values:
            return self._values[key]
        return [] if option.shape is Shape.MANY else option.default and option.parse(option.default)

    def place(self, key: str) -> str:
        return self._places.get(key, _OPTIONS[key].flag)

    def is_given(self, key: str) -> bool:
        """As a flag or in the file."""
        return key in self._values

    def changed(self, places: Mapping[str, str] | None = None, /, **values: Any) -> "Settings":
        """With ready values, which are not checked. None is the default. `places` say where they came from."""
        other = copy.copy(self)
        other._values = {key: value for key, value in (self._values | values).items() if value is not None}
        other._places = {**self._places, **(places or {})}
        other.segments = [
            segment.changed(**{key: value for key, value in values.items() if not segment.has_own(key)})
            for segment in self.segments
        ]
        return other

    def has_own(self, key: str) -> bool:
        return key in self._own

    def overruled_by(self, parts: Sequence["Settings"]) -> list[str]:
        """The flags that reach none of these segments."""
        keys = [key for key in self._values if key in self._own and key not in (*_ADDED_UP, "targets")]
        unused = [key for key in keys if all(own.name and (own.has_own(key) or not own.is_given(key)) for own in parts)]
        return list(dict.fromkeys(map(self.place, unused)))

    def executor(self) -> dict[str, Fact]:
        return stated({name: self[f"executor_{name}"] for name in EXECUTOR})

    def for_segment(self, name: str, entries: Entries) -> "Settings":
        """Or for a pool."""
        segment = copy.copy(self)
        segment.name, segment.segments = name, []
        if "price_input" in entries:  # a model's prices go together
            segment._values = {key: value for key, value in self._values.items() if key not in _OWN_PRICES}
        segment._override(_parsed(entries), entries)
        return segment

    def for_variant(self, entries: Entries, keys_go_to: str | None, notify: Notify) -> "Settings":
        """A whole run's, with these over it. Keys and headers that all variants share go to one origin only."""
        variant, values = copy.deepcopy(self), _parsed(entries)
        variant._values.pop("variants", None)
        aside = (*_OWN_PRICES, *_LIST_PRICES) if "price_input" in entries else ()
        variant._values = {key: value for key, value in variant._values.items() if key not in aside}
        if (url := values.get("url")) and keys_go_to not in (None, url.origin):
            variant.key_variable = None
            if dropped := _drop_secrets(variant._values):
                fix = "give its variant its own api-key-env, header or body"
                notify(f"The shared keys and headers are not sent to {url.origin} ({dropped}); {fix}.")
        variant._override(values, entries)
        variant.segments = [variant.for_segment(name, own) for name, own in variant["segments"]]
        variant._check_segments()
        return variant

    def _override(self, values: dict[str, Any], entries: Entries) -> None:
        values, entries = _golden_as_prompts(values, entries)
        aside = {"input_tokens", *_OF_A_GOLDEN_SET * ("golden" not in values)} if "prompts" in values else set()
        aside |= {"duration", "requests"} if "trace" in values or "burst" in values else set()  # they bring their own
        for sides in _RIVALS:
            for ours, theirs in (sides, sides[::-1]):
                aside.update(theirs if any(key in values for key in ours) else ())
        if not {"rate", "stages", "trace", "concurrency"} & set(values):  # a window alone must not change the load
            aside -= {"stages", "burst"}
        kept = {key: value for key, value in self._values.items() if key not in aside}
        self._values = (
            kept | values | {key: kept[key] + values[key] for key in _ADDED_UP if key in kept and key in values}
        )
        self._places = {key: entries[key][0] if key in values else self.place(key) for key in self._values}
        self._own = set(values)
        self._check()

    def _check(self) -> None:
        places = self._places
        for sides in _RIVALS:
            one, other = (next((places[key] for key in side if key in places), None) for side in sides)
            if one and other:
                raise InputError(f"{one} and {other} exclude each other; remove one")
        for key, needed in _NEEDS.items():
            if key in places and not any(other in places for other in needed):
                raise InputError(f"{places[key]} needs {' or '.join(BY_KEY[other].flag for other in needed)} too")

    def _check_segments(self) -> None:
        names = [segment.name for segment in self.segments]
        if len(names) > MOST_SEGMENTS or len(set(names)) < len(names):
            raise InputError(f"{self.place('segments')}: expected up to {MOST_SEGMENTS}, each with a name of its own")
        for key, needed in _NEEDS_IN_SOME_SEGMENT.items():
            for settings in (self, *self.segments):
                given = settings.has_own(key) if settings.name else key in self._places
                if given and settings[key] and not any(user[needed] for user in settings.segments or [settings]):
                    raise InputError(f"{settings.place(key)} needs {BY_KEY[needed].flag} too")

    def _take_segments_targets(self) -> None:
        own = [
            target._replace(segment=segment.name)
            for segment in self.segments
            if segment.has_own("targets")
            for target in segment["targets"]
        ]
        if own:
            self._values["targets"] = self["targets"] + own


def _golden_as_prompts(values: dict[str, Any], entries: Entries) -> tuple[dict[str, Any], Entries]:
    """A golden set is prompts that are scored too."""
    if "golden" not in values:
        return values, entries
    if "prompts" in values:
        raise InputError(f"{entries['golden'][0]} and {entries['prompts'][0]} exclude each other; remove one")
    return values | {"prompts": values["golden"]}, entries | {"prompts": entries["golden"]}


def _drop_secrets(values: dict[str, Any]) -> str:
    """Takes out the key's variable, the headers and the secret body fields. Returns their names, for a message."""
    variants_at_home = [entries for _, entries in values.get("variants", ()) if "url" not in entries]
    segments = [entries for _, entries in values.get("segments", ())]
    dropped = []
    for table in (values, *variants_at_home):
        for key in _SECRET_BEARING:
            if table.pop(key, None) is not None:
                dropped.append(key)
    bodies = [values.get("body"), values.get("request_template")]
    for entries in (*variants_at_home, *segments):
        if "request_template" in entries:
            entries["request_template"] = entries["request_template"][0], [_parsed(entries)["request_template"]]
            bodies.append(entries["request_template"][1])
        if "body" in entries:
            entries["body"] = entries["body"][0], _parsed(entries)["body"]
            bodies.append(entries["body"][1])
    dropped += [f"the body field {name[:60]}" for name in remove_secrets(bodies)]
    return ", ".join(dict.fromkeys(dropped))


def _parsed(entries: Entries) -> dict[str, Any]:
    values = {}
    for key, (place, texts) in entries.items():
        option = _OPTIONS[key]
        try:
            parsed = [option.parse(text) if isinstance(text, str) else text for text in texts]
        except InputError as error:
            names_itself = place in ("URL", "--target")
            raise InputError(str(error) if names_itself else f"{place}: {error}") from None
        if key in TABLES:
            parsed = [(name, own if isinstance(own, dict) else _typed(key, name, own)) for name, own in parsed]
        values[key] = parsed if option.shape is Shape.MANY else parsed[-1]
    return values


def _typed(kind: str, name: str, pairs: list[tuple[str, str]]) -> Entries:
    entries: Entries = {}
    for key, text in pairs:
        option = part_option(kind, key, where := f"{BY_KEY[kind].flag} {name}")
        entries.setdefault(option.key, (f"{where}: {key}", []))[1].append(text)
    return entries
