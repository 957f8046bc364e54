"""Describes a command, and turns its words into a layer of typed values. argparse does the splitting.

Every flag comes from a field of a settings struct. The structs at the end of this module declare the flags that many
commands share and that no settings file can hold, such as `--json` and `--html`.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NoReturn

from trilemma.config.loading import LayerReader, read_value
from trilemma.config.schema import Layer, LayerEntry, Option, Section, Setting, SettingField, Settings, get_field
from trilemma.config.values import FLAG, FOLDER, PATH, Origin, Scope, Switch, ValueSource, ValueType
from trilemma.errors import InputError, suggestion


@dataclass(frozen=True, kw_only=True)
class Command:
    """One command: its help, its flags, and the function that runs it and returns the exit code."""

    usage: str
    description: str
    examples: str = ""
    flags: Sequence[SettingField]
    run: Callable[[Layer], int]
    # The flags that `--help` shows. If there are none, it shows all.
    common: Sequence[Setting] = ()
    # The help, default or type of a setting that means something more particular in this command.
    help: Mapping[Any, str] = field(default_factory=dict)
    defaults: Mapping[Any, str] = field(default_factory=dict)
    types: Mapping[Any, ValueType[Any]] = field(default_factory=dict)

    def flag_fields(self) -> list[SettingField]:
        """Returns the settings that have a flag, which leaves out those that only a segment, pool or tier has."""
        return [setting for setting in self.flags if Scope.RUN in setting.scopes]

    def describe(self, setting: SettingField) -> str:
        """Returns the help of one flag, with its default."""
        attribute = getattr(setting.owner, setting.attribute)
        text = self.help.get(attribute, setting.option.help)
        if setting.option.repeated and not setting.option.positional:
            text += " It may be repeated."
        default = self.defaults.get(attribute, setting.default_text)
        if default and not _is_plain_flag(setting):
            text += f" (default: {default})"
        return text


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, and go the way of every other InputError."""

    def error(self, message: str) -> NoReturn:
        """Raises the message as an InputError."""
        raise InputError(f"{message.removeprefix('argument ')}; see `{self.prog} --help`")


def parse_arguments(name: str, command: Command, words: Sequence[str]) -> Layer:
    """Returns the values that the words give. `--help` and `--help-all` print their text and exit."""
    parser = _build_parser(name, command, show_all="--help-all" in words)
    namespace, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        raise _unknown_word_error(parser.prog, command, unknown)
    entries = {}
    for setting in command.flag_fields():
        texts = getattr(namespace, _destination(setting))
        if texts is not None and texts != []:
            entries[setting] = _read_flag(command, setting, texts)
    return Layer(entries)


def _build_parser(name: str, command: Command, *, show_all: bool) -> _Parser:
    fields = command.flag_fields()
    shown = set(fields if show_all or not command.common else map(get_field, command.common))
    epilog = command.examples
    if len(shown) < len(fields):
        epilog += f"\n`trilemma {name} --help-all` lists all {len(fields)} flags."
    parser = _Parser(
        prog=f"trilemma {name}",
        usage=f"trilemma {name} {command.usage}",
        description=command.description,
        epilog=epilog,
        allow_abbrev=False,
        add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-h", "--help", "--help-all", action="help", help=argparse.SUPPRESS)
    groups: dict[str, Any] = {"": parser}
    for setting in fields:
        title = "" if setting.option.positional else setting.owner.section.title
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        about = command.describe(setting).replace("%", "%%") if setting in shown else argparse.SUPPRESS
        _add_argument(groups[title], setting, about)
    return parser


def _add_argument(group: Any, setting: SettingField, about: str) -> None:
    option = setting.option
    destination = _destination(setting)
    if option.positional:
        group.add_argument(destination, nargs=_positional_count(setting), metavar=setting.flag, help=about)
    elif not isinstance(option.type, Switch):
        nargs = "?" if option.bare else None
        group.add_argument(
            setting.flag,
            dest=destination,
            action="append",
            nargs=nargs,
            const=option.bare,
            required=setting.is_required,
            metavar=option.type.metavar,
            help=about,
        )
    elif option.type.flag_sets is None:
        group.add_argument(setting.flag, dest=destination, action=argparse.BooleanOptionalAction, help=about)
    else:
        group.add_argument(
            setting.flag, dest=destination, action="store_const", const=option.type.flag_sets, help=about
        )


def _positional_count(setting: SettingField) -> str | None:
    if setting.option.repeated:
        return "+" if setting.is_required else "*"
    return None if setting.is_required else "?"


def _destination(setting: SettingField) -> str:
    return f"{setting.owner.__name__}.{setting.attribute}"


def _is_plain_flag(setting: SettingField) -> bool:
    value_type = setting.option.type
    return isinstance(value_type, Switch) and value_type.flag_sets is not None


def _read_flag(command: Command, setting: SettingField, texts: Any) -> LayerEntry:
    """Reads what argparse collected for one flag. If a flag that takes one value is repeated, the last one counts."""
    source = ValueSource(setting.flag, Origin.FLAG)
    if isinstance(texts, list) and not setting.option.repeated:
        texts = texts[-1]
    value_type = command.types.get(getattr(setting.owner, setting.attribute))
    if value_type:
        return LayerEntry(read_value(setting, texts, source, value_type), source)
    return LayerReader(_overridable_fields(command)).read_entry(setting, texts, source)


def _overridable_fields(command: Command) -> Sequence[SettingField]:
    """Returns the settings that a `--segment`, `--variant`, `--pool` or `--tier` may name."""
    if not any(setting.scopes is not Scope.RUN for setting in command.flags):
        return ()
    from trilemma.project import PROJECT_FIELDS

    return PROJECT_FIELDS


def _unknown_word_error(program: str, command: Command, unknown: Sequence[str]) -> InputError:
    """Names an unknown flag, but never a value, since that may be a key."""
    flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    if not flags:
        cause = "there is a word too many; flags start with --, and a value with spaces needs quotes"
        return InputError(f"{cause}; see `{program} --help`")
    hint = _suggest_flag(flags[0], command) or f"see `{program} --help-all`"
    return InputError(f"{flags[0][:60]} is not a flag of `{program}`; {hint}")


def _suggest_flag(flag: str, command: Command) -> str | None:
    """Returns advice on another tool's flag, or on a misspelled one."""
    from trilemma.project import PROJECT_FIELDS

    fields = command.flag_fields()
    for setting in (*fields, *PROJECT_FIELDS):
        if flag.replace("_", "-") not in setting.option.peer_flags:
            continue
        if setting not in fields:
            return None  # a flag of a similar spelling would mean something else
        if setting.option.positional:
            return f"give the {setting.flag} after the command, without a flag"
        return f"did you mean {setting.flag}? {command.describe(setting)}"
    known = [setting.flag for setting in fields if not setting.option.positional]
    hint = suggestion(flag, [*known, "--help", "--help-all"])
    return hint if hint.startswith("did") else None


class JsonArguments(Settings, frozen=True):
    """The flag that every command with a result has."""

    section = Section(title="output")

    json: Annotated[bool, Option(FLAG, "Print the result as one JSON document.", peer_flags=("--save-result",))] = False


class OutputArguments(JsonArguments, frozen=True):
    """How a result is shown, and the files that it is written to. Each command offers those that apply to it."""

    verbose: Annotated[bool, Option(FLAG, "Print the whole report, with all its details.")] = False
    html: Annotated[Path | None, Option(PATH, "Write the report as one HTML file that opens offline.")] = None
    markdown: Annotated[Path | None, Option(PATH, "Write the report as Markdown, for a pull request or CI.")] = None
    junit: Annotated[Path | None, Option(PATH, "Write the verdicts as JUnit XML.")] = None
    csv: Annotated[Path | None, Option(PATH, "Write the figures as a table.")] = None
    requests_csv: Annotated[Path | None, Option(PATH, "Write a table with a row for each request.")] = None
    hpa: Annotated[Path | None, Option(PATH, "Write the scaling policy as a Kubernetes HPA.")] = None
    keda: Annotated[Path | None, Option(PATH, "Write the scaling policy as a KEDA ScaledObject.")] = None
    ray_serve: Annotated[Path | None, Option(PATH, "Write the scaling policy as a Ray Serve block.")] = None
    workload: Annotated[
        Path | None, Option(PATH, "Write the calls to models as a CSV trace, for the --trace of other commands.")
    ] = None


REPORT_FLAGS = [
    OutputArguments.json,
    OutputArguments.verbose,
    OutputArguments.html,
    OutputArguments.markdown,
    OutputArguments.junit,
    OutputArguments.csv,
]
COMMON_REPORT_FLAGS = [OutputArguments.json, OutputArguments.verbose, OutputArguments.html]
AUTOSCALER_FLAGS = [OutputArguments.hpa, OutputArguments.keda, OutputArguments.ray_serve]


class RunArguments(Settings, frozen=True):
    """Where a command takes its settings from, and where it keeps its run."""

    config: Annotated[
        Path | None,
        Option(
            PATH,
            "Read settings from this file. A flag overrides them.",
            default="trilemma.toml if it is here, which needs your approval before it uses a key or runs code",
        ),
    ] = None
    out: Annotated[
        Path | None,
        Option(
            FOLDER,
            "Keep the run in this new folder.",
            default="runs/DATE_TIME",
            peer_flags=("--artifact-dir", "--output-artifact-dir", "--result-dir", "--output-dir", "--output-path"),
        ),
    ] = None
    dry_run: Annotated[bool, Option(FLAG, "Show the requests and their price, and send nothing.")] = False
