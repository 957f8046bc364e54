"""Every flag, key, route and metric of the release still exists. New ones may be added freely.

Never edit `release.json`. A name that was changed on purpose goes into CHANGED, with its upgrade step in CHANGELOG.md.
"""

import inspect
import json
import re
from pathlib import Path

import pytest
import tomlkit

import trilemma
from tests import gateways
from tests.contract import surface
from trilemma.analysis.comparison import Comparison
from trilemma.analysis.history import History
from trilemma.analysis.opening import MultiRunSummary
from trilemma.analysis.settings import REPORT_FIELDS
from trilemma.analysis.summary import Summary
from trilemma.assistant.training import CalibrationResult, RouterResult
from trilemma.capacity.frontier import Frontier
from trilemma.capacity.prediction import Prediction
from trilemma.capacity.size import SizeResult
from trilemma.cli.main import main
from trilemma.config.loading import NamedTables, Subtable
from trilemma.config.schema import all_fields
from trilemma.config.values import Scope
from trilemma.gateway.settings import GatewaySettings
from trilemma.loadgen.plan import RunForecast, SweepForecast
from trilemma.loadgen.settings import BENCH_FIELDS
from trilemma.project import PROJECT_FIELDS, read_project_file
from trilemma.records.manifest import Manifest
from trilemma.records.record import Record
from trilemma.report.evidence import PackVerification
from trilemma.sweeps.settings import SWEEP_FIELDS
from trilemma.sweeps.summary import SweepSummary
from trilemma.traces.result import Explanation
from trilemma.twin.fitted import FittedTwin

RELEASE = surface.read_release()
CHANGED = {
    "open_run": ["others"],  # the name of its **keywords, which no caller can use
    "status": ["tenants.team.month_usd"],  # it is projected_month_usd
}
STRUCTS = {
    "run": Summary,
    "several": MultiRunSummary,
    "sweep": SweepSummary,
    "prediction": Prediction,
    "size": SizeResult,
    "frontier": Frontier,
    "comparison": Comparison,
    "history": History,
    "explanation": Explanation,
    "record": Record,
    "manifest": Manifest,
    "dry run": RunForecast,
    "sweep's dry run": SweepForecast,
    "twin": FittedTwin,
    "calibration": CalibrationResult,
    "router": RouterResult,
    "verification": PackVerification,
}


def paths(names_by_parent):
    """The dotted paths that a table of the snapshot stands for."""
    found = set()
    for parent, names in names_by_parent.items():
        listed = names.split() if isinstance(names, str) else names
        found |= {f"{parent}.{name}".lstrip(".") for name in listed}
    return found


def missing(released, current, subject):
    return sorted(released - current - set(CHANGED.get(subject, ())))


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit):
        main([command, "--help", "--help-all"])
    flags = surface.flags_in_help(capsys.readouterr().out)
    current = {f"{flag}=" if takes_value else flag for flag, takes_value in flags.items()}
    assert not missing(set(RELEASE["flags"][command].split()), current, command)


def test_each_key_of_trilemma_toml_takes_the_releases_example():
    Path("all.toml").write_text(tomlkit.dumps(RELEASE["config"]))
    read = {field.toml_path for field in read_project_file(Path("all.toml"))}
    assert len(read) > 150


def declared_paths(settings_type, prefix=""):
    """The dotted path of each key and table that a struct declares, with * for a table's name."""
    found = set()
    for field in all_fields(settings_type):
        path = prefix + field.toml_path
        found |= {path, prefix + (field.section or field.key)}
        value_type = field.option.type
        if isinstance(value_type, Subtable):
            separator = ".*." if isinstance(value_type, NamedTables) else "."
            found |= declared_paths(value_type.settings_type, path + separator)
    return found


def test_keys_of_a_gateways_file():
    assert not missing(paths(RELEASE["gateway config"]), declared_paths(GatewaySettings), "gateway config")


def test_a_gateways_template_loads_with_every_setting_uncommented(cli):
    assert cli("init --gateway").code == 0
    text = re.sub(r"(?m)^# (?=\[|\w+ =)", "", Path("gateway.toml").read_text())
    comments = [line for line in text.splitlines()[1:] if line.startswith("#")]
    assert all(line.startswith("## ") for line in comments)
    Path("all.toml").write_text(text)
    run = cli("serve all.toml --check")
    assert run.code == 0, run.err


@pytest.mark.parametrize("kind", RELEASE["overrides"])
def test_keys_of_segments_variants_pools_and_tiers(kind):
    scope = Scope[kind.removesuffix("s").upper()]
    current = {field.name for field in PROJECT_FIELDS if scope in field.scopes}
    assert not missing(set(RELEASE["overrides"][kind].split()), current, kind)


def test_python_names_and_keywords():
    for name, parameters in RELEASE["python"].items():
        current = set(inspect.signature(getattr(trilemma, name)).parameters)
        assert not missing(set(parameters.split()), current, name)
    for name, fields in {"bench": BENCH_FIELDS, "sweep": SWEEP_FIELDS, "open_run": REPORT_FIELDS}.items():
        assert not missing(set(RELEASE["keywords"][name].split()), {field.name for field in fields}, name)


@pytest.mark.parametrize("result", RELEASE["structs"])
def test_declared_json_keys_and_enum_values(result):
    current = paths(surface.keys_in_struct(STRUCTS[result]))
    assert not missing(paths(RELEASE["structs"][result]), current, result)


@pytest.mark.parametrize("document", RELEASE["documents"])
def test_printed_json_keys(document, cli):
    surface.copy_samples()
    printed = cli(f"{surface.JSON_COMMANDS[document]} --json").json
    assert not missing(paths(RELEASE["documents"][document]), surface.keys_in_document(printed), document)


def test_the_gateways_routes_headers_metrics_and_status(serve, gateway):
    running = gateway(surface.GATEWAY_SETTINGS.format(url=serve().url))
    operator = running.keys[None]
    assert set(RELEASE["headers"].split()) <= set(running.chat("team").headers)
    gateways.until(lambda: running.metric("requests_total"))
    metrics = surface.metrics_in_page(running.send("GET", "/metrics", tenant=operator).body.decode())
    assert not missing(paths(RELEASE["metrics"]), paths(metrics), "metrics")

    def status_with_traffic():
        status = running.send("GET", "/status.json", tenant=operator).json
        return status if json.dumps(status).count("ttft") > 1 else None

    status_keys = surface.keys_in_document(gateways.until(status_with_traffic))
    assert not missing(paths(RELEASE["status"]), status_keys, "status")
    for route, status in RELEASE["routes"].items():
        method, path = route.split()
        is_for_clients = method == "POST" or "/v1" in path or "models" in path
        body = b"not JSON" if method == "POST" else None
        assert running.send(method, path, body, tenant="team" if is_for_clients else operator).status == status, route
