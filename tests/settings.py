"""Settings for tests, written as a user would write them."""

import shlex

from trilemma.capacity.settings import CapacitySettings
from trilemma.cli.command import Command, parse_arguments
from trilemma.project import PROJECT_FIELDS, load_settings, read_keywords

_ANY_FLAG = Command(usage="", description="", flags=PROJECT_FIELDS, run=lambda arguments: 0)


def from_flags(line, config=None, notify=lambda note: None, settings_type=CapacitySettings):
    return load_settings(settings_type, parse_arguments("test", _ANY_FLAG, shlex.split(line)), config, notify)


def from_keywords(settings_type=CapacitySettings, **keywords):
    return load_settings(settings_type, read_keywords(keywords))
