"""The base class of all settings, and the way to declare one.

A setting is one annotated field of a frozen struct:

    class TrafficSettings(Settings, frozen=True):
        section = Section("traffic", "load")

        warmup_s: Annotated[float, Option(DELAY, "Send load for this long before measuring.")] = 10.0

That line gives the flag `--warmup`, the key `warmup` under `[traffic]`, the Python keyword `warmup`, the help and the
row in the reference. The suffix `_s` marks seconds, and is left out of all those names.

A field whose type is another Settings class, with no Option, is a section: its settings count as the outer struct's.

Code reads a setting as an attribute, such as `settings.traffic.warmup_s`. To ask about a setting, it names the
attribute on the class, as in `settings.is_set(TrafficSettings.warmup_s)`, so that mypy checks the name.
"""

import functools
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar, cast

import msgspec
from msgspec.structs import replace

from trilemma.config.values import Origin, Scope, ValueSource, ValueType
from trilemma.errors import InputError

T = TypeVar("T")
S = TypeVar("S", bound="Settings")

# A setting, given as its attribute on the class, such as `TrafficSettings.rate`, or as its SettingField.
Setting = object

_DIGEST_CHARACTERS = 16


class Section(NamedTuple):
    """What the settings of one struct have in common.

    `name` is their table in a TOML file, or empty for the top level. `title` heads them in the help. `prefix` starts
    their flags and keywords. `scopes` says whether segments, variants, pools or tiers may have values of their own.
    """

    name: str = ""
    title: str = ""
    prefix: str = ""
    scopes: Scope = Scope.RUN


@dataclass(frozen=True)
class Option:
    """Describes one setting. Only its type and its help are needed."""

    type: ValueType[Any]
    help: str
    _: KW_ONLY
    default: str | None = None  # the default in words, where the field's value does not say it
    example: object = None  # a value for the commented file, where the default is no example
    repeated: bool = False  # the field is a tuple, and the flag may be given several times
    cumulative: bool = False  # a flag or a segment adds to the earlier values, and does not replace them
    positional: bool = False
    bare: str | None = None  # the value of a flag that is given without one
    peer_flags: tuple[str, ...] = ()  # what other tools call this flag
    stored: bool = False  # it bears on a run's figures, so `describe_stored` puts it in the run's manifest
    # Each of these replaces what follows from the field's name and its section.
    name: str | None = None
    flag: str | None = None
    key: str | None = None
    section: str | None = None
    scopes: Scope | None = None


@dataclass(frozen=True, eq=False)
class SettingField:
    """One setting of a struct, with all its names."""

    owner: type["Settings"]
    attribute: str
    option: Option
    default: Any
    name: str  # as a Python keyword, and inside a segment, variant, pool or tier
    flag: str
    section: str
    key: str
    scopes: Scope

    @property
    def is_required(self) -> bool:
        """Whether the setting has no default."""
        return self.default is msgspec.NODEFAULT

    @property
    def toml_path(self) -> str:
        """The dotted key in a TOML file, such as `traffic.rate`."""
        return f"{self.section}.{self.key}" if self.section else self.key

    @property
    def default_text(self) -> str | None:
        """The default as the help shows it, or None if there is nothing to show."""
        if self.option.default is not None:
            return self.option.default
        if self.is_required or self.default is None or self.option.repeated or self.default in ((), {}, ""):
            return None
        return self.option.type.format(self.default)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_field, (getattr(self.owner, self.attribute),)


class LayerEntry(NamedTuple):
    """A typed value, and where it came from."""

    value: Any
    source: ValueSource


@dataclass(frozen=True)
class Layer:
    """The values that one place gives: a file, the command line, the keywords of a call, or one segment."""

    entries: Mapping[SettingField, LayerEntry] = field(default_factory=dict)
    scope: Scope = Scope.RUN

    def __contains__(self, setting: Setting) -> bool:
        return get_field(setting) in self.entries

    def __iter__(self) -> Iterator[SettingField]:
        return iter(self.entries)

    def get(self, setting: T) -> T | None:
        """Returns the value that this layer gives a setting, if any."""
        entry = self.entries.get(get_field(setting))
        return cast(T, entry.value) if entry else None

    def has_any(self, settings: Iterable[Setting]) -> bool:
        """Returns whether this layer gives any of these settings."""
        return any(setting in self for setting in settings)

    def with_value(self, setting: Setting, value: object, source: ValueSource | None = None) -> "Layer":
        """Returns a layer in which a setting has this value. Without a source, it keeps the one that it had."""
        setting_field = get_field(setting)
        entry = LayerEntry(value, source or self.entries[setting_field].source)
        return Layer({**self.entries, setting_field: entry}, self.scope)

    def without(self, *settings: Setting) -> "Layer":
        """Returns a layer that does not give these settings."""
        removed = {get_field(setting) for setting in settings}
        return Layer({key: entry for key, entry in self.entries.items() if key not in removed}, self.scope)


class Overrides(NamedTuple):
    """The name of a segment, variant, pool or tier, and the values in which it differs from the run."""

    name: str
    layer: Layer


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A frozen struct of settings that remembers where each value came from, so that an error can name it."""

    section: ClassVar[Section] = Section()

    sources: dict[str, ValueSource] = {}  # by attribute
    table_label: str | None = None  # such as `gateway.toml: pools.main`, if these are one table of a file

    @classmethod
    def alternatives(cls) -> list[tuple[Sequence[Setting], Sequence[Setting]]]:
        """Returns pairs of groups that exclude each other. A flag from one group discards the file's other group."""
        return []

    @classmethod
    def superseded_by(cls, layer: Layer) -> set[SettingField]:
        """Returns the settings that go back to their defaults when this layer is applied."""
        superseded: set[SettingField] = set()
        for first, second in cls.alternatives():
            if layer.has_any(first):
                superseded.update(map(get_field, second))
            if layer.has_any(second):
                superseded.update(map(get_field, first))
        return superseded

    def validate(self) -> None:
        """Raises InputError if the settings do not go together. A subclass adds its rules and calls this."""
        for first_group, second_group in self.alternatives():
            first = self.first_set(first_group)
            second = self.first_set(second_group)
            if first and second:
                raise InputError(
                    f"{self.display_name(first)} and {self.display_name(second)} exclude each other; remove one"
                )
        for attribute in sections(type(self)):
            getattr(self, attribute).validate()

    def require(self, settings: Iterable[Setting], *, needs: Sequence[Setting]) -> None:
        """Raises InputError if one of `settings` is set and none of `needs` is."""
        dependent = self.first_set(settings)
        if dependent and not self.first_set(needs):
            names = [needed.key if self.table_label else needed.flag for needed in map(get_field, needs)]
            raise InputError(f"{self.display_name(dependent)} needs {' or '.join(names)} too")

    def source(self, setting: Setting) -> ValueSource | None:
        """Returns where a setting's value came from, or None if it is the default."""
        setting_field = get_field(setting)
        return self._section_holding(setting_field).sources.get(setting_field.attribute)

    def value(self, setting: T) -> T:
        """Returns a setting's value. It is for code that goes through a list of settings."""
        setting_field = get_field(setting)
        return cast(T, getattr(self._section_holding(setting_field), setting_field.attribute))

    def is_set(self, setting: Setting) -> bool:
        """Returns whether a setting was given a value, in any way."""
        return self.source(setting) is not None

    def first_set(self, settings: Iterable[Setting]) -> SettingField | None:
        """Returns the first of these settings that was given a value."""
        return next((get_field(setting) for setting in settings if self.is_set(setting)), None)

    def is_argument(self, setting: Setting) -> bool:
        """Returns whether a flag or a keyword set this for the whole run."""
        source = self.source(setting)
        return source is not None and source.scope is Scope.RUN and source.origin in (Origin.FLAG, Origin.KEYWORD)

    def is_from_file(self, setting: Setting) -> bool:
        """Returns whether a TOML file set this."""
        source = self.source(setting)
        return source is not None and source.origin is Origin.FILE

    def is_set_for(self, setting: Setting, scope: Scope) -> bool:
        """Returns whether a segment, variant, pool or tier set this itself, and did not inherit it from the run."""
        source = self.source(setting)
        return source is not None and source.scope in scope

    def display_name(self, setting: Setting) -> str:
        """Returns what a message should call a setting: the flag, keyword or key that gave it, or that would."""
        source = self.source(setting)
        return source.label if source else _unset_label(get_field(setting), self.table_label)

    def error(self, setting: Setting, cause: str) -> InputError:
        """Returns an error that names a setting as the user gave it."""
        return InputError(f"{self.display_name(setting)}: {cause}")

    def as_layer(self, settings: Iterable[Setting]) -> Layer:
        """Returns the values of those of these settings that are set."""
        entries = {}
        for setting in settings:
            source = self.source(setting)
            if source:
                entries[get_field(setting)] = LayerEntry(self.value(setting), source)
        return Layer(entries)

    def apply(self, layer: Layer) -> Self:
        """Returns these settings with a layer's values over them. Settings of other commands are ignored."""
        changes: dict[SettingField, LayerEntry | None] = dict.fromkeys(self.superseded_by(layer))
        for setting_field, entry in layer.entries.items():
            if setting_field.option.cumulative and setting_field in all_fields(type(self)):
                entry = LayerEntry((*self.value(cast(Any, setting_field)), *entry.value), entry.source)
            changes[setting_field] = entry
        return self._replace(changes)

    def with_values(self, values: Mapping[Any, object], *, label: str | None = None) -> Self:
        """Returns these settings with values that Trilemma worked out. They are not checked, and None is the default.

        Messages go on calling each setting what the user called it, unless there is a `label`.
        """
        changes: dict[SettingField, LayerEntry | None] = {}
        for setting, value in values.items():
            setting_field = get_field(setting)
            source = self.source(setting)
            if label or source is None:
                source = ValueSource(label or setting_field.flag, Origin.DERIVED)
            changes[setting_field] = None if value is None else LayerEntry(value, source)
        return self._replace(changes)

    def without(self, *settings: Setting) -> Self:
        """Returns these settings with some of them back at their defaults."""
        return self._replace(dict.fromkeys(map(get_field, settings)))

    def without_sources(self) -> Self:
        """Returns the same values without the record of where they came from, so that equal settings compare equal."""
        stripped = {attribute: getattr(self, attribute).without_sources() for attribute in sections(type(self))}
        return replace(self, **stripped, sources={}, table_label=None)

    def _replace(self, changes: Mapping[SettingField, LayerEntry | None]) -> Self:
        """Applies the changes to this struct and to its sections. None restores the default."""
        values: dict[str, Any] = {}
        sources = dict(self.sources)
        for setting_field, entry in changes.items():
            if not isinstance(self, setting_field.owner):
                continue
            if entry is None:
                values[setting_field.attribute] = setting_field.default
                sources.pop(setting_field.attribute, None)
            else:
                values[setting_field.attribute] = entry.value
                sources[setting_field.attribute] = entry.source
        for attribute in sections(type(self)):
            values[attribute] = getattr(self, attribute)._replace(changes)
        return replace(self, **values, sources=sources)

    def _section_holding(self, setting_field: SettingField) -> "Settings":
        holder = self
        for attribute in _attribute_path(type(self), setting_field.owner):
            holder = getattr(holder, attribute)
        return holder


def load_layer(settings_type: type[S], layer: Layer, table_label: str | None = None) -> S:
    """Returns validated settings with the values of one layer. Its values for other structs are ignored."""
    settings = _construct(settings_type, layer, table_label)
    settings.validate()
    return settings


def inherited_values(settings: Settings, subclass: type[Settings]) -> dict[str, Any]:
    """Returns the values for the fields that a struct inherits. The caller gives those that it declares itself."""
    values = msgspec.structs.asdict(settings.without_sources())
    inherited = set(subclass.__struct_fields__) - set(subclass.__annotations__)
    return {name: value for name, value in values.items() if name in inherited}


def describe_stored(settings: Settings) -> dict[str, object]:
    """Returns by name each setting that is declared `stored` and is not at its default, in a form without secrets.

    A number, a switch or a member of an enum is kept as it is. Any other value could hold a secret or a user's text, so
    only a digest of it is kept, which still shows whether it changed.
    """
    description: dict[str, object] = {}
    for setting_field in all_fields(type(settings)):
        option = setting_field.option
        value = settings.value(cast(Any, setting_field))
        if not option.stored or value == setting_field.default:
            continue
        if option.repeated:
            description[setting_field.name] = [_describe_value(item, option.type) for item in value]
        else:
            description[setting_field.name] = _describe_value(value, option.type)
    return description


def _describe_value(value: object, value_type: ValueType[Any]) -> object:
    import hashlib  # `--help` has no need of it

    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, int | float):
        return value
    text = value_type.format(value).encode(errors="backslashreplace")
    return f"sha256:{hashlib.sha256(text).hexdigest()[:_DIGEST_CHARACTERS]}"


def get_field(setting: Setting) -> SettingField:
    """Returns the description of a setting that is named on its class, as in `get_field(TrafficSettings.rate)`."""
    if isinstance(setting, SettingField):
        return setting
    descriptor = cast(Any, setting)
    return _declared_fields(descriptor.__objclass__)[descriptor.__name__]


@functools.cache
def all_fields(settings_type: type[Settings]) -> tuple[SettingField, ...]:
    """Returns every setting of a struct, with those that it inherits and those of its sections, in their order."""
    fields: list[SettingField] = []
    for attribute in settings_type.__struct_fields__:
        if attribute in sections(settings_type):
            fields += all_fields(sections(settings_type)[attribute])
        elif attribute in _declared_fields(getattr(settings_type, attribute).__objclass__):
            fields.append(get_field(getattr(settings_type, attribute)))
    return tuple(fields)


def select_fields(*selections: Setting, without: Iterable[Setting] = ()) -> list[SettingField]:
    """Returns a list of settings. Each selection, and each of `without`, is a setting or a whole Settings class."""
    excluded = set(_expand(without))
    return [setting_field for setting_field in dict.fromkeys(_expand(selections)) if setting_field not in excluded]


@functools.cache
def sections(settings_type: type[Settings]) -> dict[str, type[Settings]]:
    """Returns the sections of a struct by their attribute."""
    annotations = typing.get_type_hints(settings_type, include_extras=True)
    return {name: annotation for name, annotation in annotations.items() if _is_settings_class(annotation)}


def _construct(settings_type: type[S], layer: Layer, table_label: str | None) -> S:
    values: dict[str, Any] = {}
    sources = {}
    for attribute, section_type in sections(settings_type).items():
        values[attribute] = _construct(section_type, layer, table_label)
    for setting_field in all_fields(settings_type):
        if not issubclass(settings_type, setting_field.owner):
            continue
        if setting_field in layer:
            entry = layer.entries[setting_field]
            values[setting_field.attribute] = entry.value
            sources[setting_field.attribute] = entry.source
        elif setting_field.is_required:
            raise InputError(f"{_unset_label(setting_field, table_label)}: it is needed")
    return settings_type(**values, sources=sources, table_label=table_label)


def _unset_label(setting_field: SettingField, table_label: str | None) -> str:
    if table_label is None:
        return setting_field.flag
    return ValueSource(table_label, Origin.FILE).child(setting_field.toml_path).label


def _expand(selections: Iterable[Any]) -> Iterator[SettingField]:
    for selection in selections:
        if _is_settings_class(selection):
            yield from all_fields(selection)
        else:
            yield get_field(selection)


def _is_settings_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Settings)


@functools.cache
def _declared_fields(owner: type[Settings]) -> dict[str, SettingField]:
    """Returns the settings that a class declares itself, by their attribute."""
    fields = {}
    for struct_field in msgspec.structs.fields(owner):
        annotation = struct_field.type
        if typing.get_origin(annotation) is not Annotated or struct_field.name not in vars(owner):
            continue
        option: Option = annotation.__metadata__[0]
        default = struct_field.default
        if struct_field.default_factory is not msgspec.NODEFAULT:
            default = struct_field.default_factory()
        base_name = struct_field.name.removesuffix("_s")
        name = option.name or owner.section.prefix + base_name
        fields[struct_field.name] = SettingField(
            owner=owner,
            attribute=struct_field.name,
            option=option,
            default=default,
            name=name,
            flag=option.flag or "--" + name.replace("_", "-"),
            section=owner.section.name if option.section is None else option.section,
            key=option.key or base_name,
            scopes=option.scopes or owner.section.scopes,
        )
    return fields


@functools.cache
def _attribute_path(outer: type[Settings], owner: type[Settings]) -> tuple[str, ...]:
    """Returns the attributes that lead from a struct to its section of the class `owner`."""
    if issubclass(outer, owner):
        return ()
    for attribute, section_type in sections(outer).items():
        if any(setting_field.owner is owner for setting_field in all_fields(section_type)):
            return attribute, *_attribute_path(section_type, owner)
    raise TypeError(f"{outer.__name__} has no {owner.__name__}")
