"""TEMPORARY: lets code that still looks settings up by string run on the typed structs. Do not use it in new code."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trilemma.capacity.settings import CapacitySettings
from trilemma.config.loading import LayerReader
from trilemma.config.schema import Layer, Overrides, all_fields
from trilemma.config.values import Origin, Scope, ValueSource
from trilemma.project import PROJECT_FIELDS, load_settings
from trilemma.workload.settings import WorkloadSettings

Notify = Callable[[str], None]
FIELDS = {field.name: field for field in PROJECT_FIELDS}


def from_flags(flags: dict[str, list[str]]) -> Layer:
    reader = LayerReader(PROJECT_FIELDS)
    entries = {}
    for key, texts in flags.items():
        field = FIELDS[key]
        value = texts if field.option.repeated else texts[-1]
        entries[field] = reader.read_entry(field, value, ValueSource(field.flag, Origin.FLAG))
    return Layer(entries)


if TYPE_CHECKING:
    Settings = Any
else:

    class Settings:
        def __new__(cls, given, config: Path | None = None, notify=print):
            return load_settings(CapacitySettings, given or Layer(), config, notify)

    def _field(self, key):
        field = self.prompt_setting if key == "prompts" else FIELDS[key]
        return field if field in all_fields(type(self)) else None

    def _get(self, key):
        field = _field(self, key)
        value = self.value(field) if field else FIELDS[key].default
        if key == "request_template":
            return value and value.body
        return list(value) if FIELDS[key].option.repeated else value

    def _has_own(self, key):
        if not (field := _field(self, key)):
            return False
        if self.name is not None:
            return self.is_set_for(field, Scope.SEGMENT | Scope.POOL | Scope.TIER)
        return self.is_argument(field) or self.is_set_for(field, Scope.VARIANT)

    def _changed(self, places=None, /, **values):
        changes = {
            FIELDS[key]: tuple(value) if value is not None and FIELDS[key].option.repeated else value
            for key, value in values.items()
            if FIELDS[key] in all_fields(type(self))
        }
        return self.with_values(changes, label=next(iter(places.values())) if places else None)

    def _for_segment(self, name, layer):
        part = self.for_part(Overrides(name, layer or Layer(scope=Scope.SEGMENT)))
        part.validate()
        return part

    def _overruled_by(self, parts):
        keys = [key for key in FIELDS if key not in ("headers", "body", "targets", "golden") and _has_own(self, key)]
        unused = [key for key in keys if all(p.name and (_has_own(p, key) or not p.is_given(key)) for p in parts)]
        return list(dict.fromkeys(map(self.place, unused)))

    WorkloadSettings.__getitem__ = _get
    WorkloadSettings.place = lambda self, key: self.display_name(f) if (f := _field(self, key)) else FIELDS[key].flag
    WorkloadSettings.is_given = lambda self, key: bool(_field(self, key)) and self.is_set(_field(self, key))
    WorkloadSettings.has_own = _has_own
    WorkloadSettings.changed = _changed
    WorkloadSettings.for_segment = _for_segment
    WorkloadSettings.overruled_by = _overruled_by
