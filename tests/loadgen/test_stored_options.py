"""A setting that is declared `stored` is in a run's manifest, is compared, and is checked when a sweep resumes."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import pytest

from tests.made_up import noisy, stored
from tests.settings import from_keywords
from trilemma.config.schema import Option, Settings, describe_stored
from trilemma.config.values import Scope, ValueType, enum_choice
from trilemma.errors import InputError
from trilemma.loadgen.plan import RunPlan
from trilemma.sweeps.settings import SweepSettings
from trilemma.sweeps.sweep import Sweep

TEXT = ValueType("TEXT", str)
SECRET = "Use the key sk-12345678901234567890."


class Effort(StrEnum):
    LOW = "low"
    HIGH = "high"


class AddedSettings(Settings, frozen=True):
    """Settings that a developer might add."""

    system_prompt: Annotated[str | None, Option(TEXT, "", stored=True, scopes=Scope.SEGMENT)] = None
    stops: Annotated[tuple[str, ...], Option(TEXT, "", stored=True, repeated=True)] = ()
    top_k: Annotated[int, Option(ValueType("N", int), "", stored=True)] = 40
    effort: Annotated[Effort, Option(enum_choice("EFFORT", Effort), "", stored=True)] = Effort.LOW
    remark: Annotated[str | None, Option(TEXT, "")] = None


class ExtendedSettings(SweepSettings, frozen=True):
    """A sweep's settings, which include a run's, with the added ones."""

    added: AddedSettings = AddedSettings()


def settings_with(url="http://127.0.0.1:9", **added):
    settings = from_keywords(SweepSettings, url=url, model="m")
    return ExtendedSettings(**msgspec.structs.asdict(settings), added=AddedSettings(**added))


def describe(**added):
    return RunPlan(settings_with(**added).with_open_loop(), discover=False).describe()


def test_only_declared_settings_that_are_not_at_their_defaults_are_stored():
    assert "options" not in describe(remark="not stored", top_k=40)
    assert describe(top_k=0, effort=Effort.HIGH)["options"] == {"top_k": 0, "effort": "high"}


def test_text_is_stored_as_a_digest():
    description = describe_stored(AddedSettings(system_prompt=SECRET, stops=(SECRET, "other")))
    assert "sk-" not in str(description)
    assert description["system_prompt"] == description["stops"][0] != description["stops"][1]


def test_compare_lists_a_setting_that_differs(cli):
    stored("a", noisy(50), settings=describe(top_k=1))
    stored("b", noisy(50), settings=describe(top_k=1, system_prompt=SECRET))
    result = cli("compare a b --json")
    assert [difference["name"] for difference in result.at("comparisons.0.differences")] == ["system_prompt"]
    assert "conditions_differ" in result.warnings
    assert "sk-" not in Path("b/run.json").read_text()


@pytest.mark.parametrize(("before", "now"), [("a", "b"), (None, "b"), ("a", None)])
def test_a_sweep_does_not_resume_with_another_value(serve, tmp_path, before, now):
    url = serve().url
    folder = tmp_path / "swept"
    first = Sweep(settings_with(url, system_prompt=before), folder, lambda _: None)
    first.interrupt()
    first.run()
    with pytest.raises(InputError, match="another system_prompt"):
        Sweep(settings_with(url, system_prompt=now), folder, lambda _: None)
