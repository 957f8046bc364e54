"""What follows from declaring a setting, and that every declared setting is sound."""

import pickle
import types
import typing
from datetime import timedelta
from typing import Annotated

import msgspec
import pytest

from tests.settings import from_flags, from_keywords
from trilemma.config.loading import NamedOverrides, NamedTables, Subtable, example_value, load_table
from trilemma.config.schema import Layer, Option, Section, Settings, get_field
from trilemma.config.values import DURATION, NAME, SWITCH, Count, Origin, Scope, ValueSource
from trilemma.errors import InputError
from trilemma.project import PROJECT_FIELDS
from trilemma.workload.settings import TrafficSettings

IN_A_FILE = ValueSource("a.toml:", Origin.FILE)
PLAIN_FIELDS = [field for field in PROJECT_FIELDS if not isinstance(field.option.type, NamedOverrides)]


class Cache(Settings, frozen=True):
    ttl_s: Annotated[float, Option(DURATION, "How long an answer is kept.")] = 60.0


class Backend(Settings, frozen=True):
    model: Annotated[str, Option(NAME, "Its model.")]
    serial: Annotated[bool, Option(SWITCH, "One at a time.")] = False
    cache: Annotated[Cache | None, Option(Subtable(Cache), "Its cache.")] = None


class Server(Settings, frozen=True):
    section = Section("server")

    port: Annotated[int, Option(Count(0, 65535), "Its port.")] = 8080


class Root(Settings, frozen=True):
    server: Server = Server()
    backends: Annotated[dict[str, Backend], Option(NamedTables(Backend), "The backends.")] = {}


def has_type(value, annotation):
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return has_type(value, typing.get_args(annotation)[0])
    if origin in (types.UnionType, typing.Union):
        return any(has_type(value, member) for member in typing.get_args(annotation))
    if origin is typing.Literal:
        return value in typing.get_args(annotation)
    if annotation is float:
        return isinstance(value, int | float)
    return isinstance(value, origin or annotation)


def read(field, value):
    if field.option.repeated:
        return tuple(field.option.type.read_many(value, IN_A_FILE))
    return field.option.type.read(value, IN_A_FILE)


@pytest.mark.parametrize("field", PLAIN_FIELDS, ids=lambda field: field.name)
def test_a_settings_value_has_its_declared_type_and_its_help_shows_its_real_default(field):
    annotation = {member.name: member.type for member in msgspec.structs.fields(field.owner)}[field.attribute]
    assert has_type(field.default, annotation)
    if Scope.RUN in field.scopes:
        assert has_type(read(field, example_value(field)), annotation)
    if field.default not in (None, ()):
        assert read(field, field.default_text) == field.default
    assert field.option.help[0].isupper() and field.option.help.endswith(".")


def test_no_two_settings_share_a_name():
    for names in ([field.name for field in PROJECT_FIELDS], [field.toml_path for field in PROJECT_FIELDS]):
        assert len(set(names)) == len(names)


def test_one_field_gives_the_flag_the_key_and_the_keyword():
    field = get_field(TrafficSettings.warmup_s)
    assert (field.flag, field.toml_path, field.name) == ("--warmup", "traffic.warmup", "warmup")
    for settings in (from_flags("--warmup 1.5s"), from_keywords(warmup=1.5), from_keywords(warmup=timedelta(0, 1.5))):
        assert settings.traffic.warmup_s == 1.5


def test_tables_are_read_into_structs_and_flags_reach_every_one():
    document = {"server": {"port": 1}, "backends": {"a": {"model": "m", "cache": {}}, "b": {"model": "n"}}}
    flags = Layer().with_value(Backend.serial, True, ValueSource("--serial", Origin.FLAG))
    root = load_table(Root, document, IN_A_FILE, flags)
    assert root.server.port == 1
    assert [(backend.serial, backend.cache is None) for backend in root.backends.values()] == [
        (True, False),
        (True, True),
    ]
    assert root.backends["a"].cache.display_name(Cache.ttl_s) == "a.toml: backends.a.cache.ttl"
    assert root.backends["a"].display_name(Backend.serial) == "--serial"
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(root), type=Root) == root


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"backends": {"a": {}}}, "a.toml: backends.a.model: it is needed"),
        ({"backends": {"a": {"model": "m", "cache": {"tll": "1s"}}}}, "a.toml: backends.a.cache.tll is unknown"),
        ({"backends": {"a": {"model": "m", "cache": 1}}}, r"must be a section, written \[backends.a.cache\]"),
        ({"backends": {"a b": {}}}, "a.toml: backends.a b: a name has up to 64"),
    ],
)
def test_an_error_in_a_table_names_its_key(document, message):
    with pytest.raises(InputError, match=message):
        load_table(Root, document, IN_A_FILE)


def test_a_derived_value_reaches_the_segments_that_have_none_of_their_own():
    settings = from_flags("--segment 'a output-tokens=5' --segment b")
    lengths = from_flags("--output-tokens 7").traffic.output_tokens
    changed = settings.with_values({TrafficSettings.output_tokens: lengths})
    assert [segment.traffic.output_tokens.low for segment in changed.segments] == [5, 7]
    assert changed.is_set(TrafficSettings.output_tokens) and not changed.is_argument(TrafficSettings.output_tokens)
    assert changed.without(TrafficSettings.output_tokens) == settings


def test_settings_can_be_sent_to_another_process():
    settings = from_flags("--rate 5 --segment 'a output-tokens=5' --pool 'p slots=3'")
    assert pickle.loads(pickle.dumps(settings)) == settings
