"""The flags that many commands share and that no settings file can hold, such as `--json` and `--html`."""

from pathlib import Path
from typing import Annotated

from trilemma.config.schema import Option, Section, Settings
from trilemma.config.values import FLAG, FOLDER, PATH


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
