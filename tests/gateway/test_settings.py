"""A gateway's settings file and flags: what they resolve to, and the error that names a wrong one."""

import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from tests.gateways import pool, section
from trilemma.cli.command import parse_arguments
from trilemma.cli.serving import SERVE
from trilemma.gateway.setup import GatewaySetup
from trilemma.gateway.startup import load_gateway
from trilemma.policy.admission import LatencyLimits

URL = "http://127.0.0.1:9"
ONE_POOL = pool("p", URL, models=["m"])
ERROR_BY_FILE = {
    "": "names no backend",
    "[pools.p]": "pools.p.url: expected",
    "pools = 3": "pools must be a section",
    "version = 2": "upgrade Trilemma",
    "[endpoint]": "settings of a load test",
    "[pool.p]": "pool is unknown; did you mean pools?",
    pool("p", URL, slot=3): "pools.p.slot is unknown; did you mean slots?",
    pool("p", URL, slots=0): "pools.p.slots: expected a number",
    pool("p", URL, slots=[1]): "pools.p.slots: expected one",
    pool("p", "localhost:80"): "pools.p.urls: the URL must start",
    pool("p", URL, URL): "comes twice",
    pool("p", URL, api_key="sk-never-shown"): "keep keys out of this file, and use api_key_env",
    pool("p", URL, api_key_env="sk-never-shown"): "pools.p.api_key_env: no environment variable",
    pool("p", URL, api_key_file="nowhere"): "pools.p.api_key_file: cannot read",
    pool("p", URL, headers={"a": "b\r\nc: d"}): "pools.p.headers: header a",
    pool("p", URL, ca="nowhere"): "pools.p.ca: cannot use",
    pool("p", URL, sweep="nowhere"): "pools.p.sweep: nowhere is not a sweep",
    pool("p", URL, spend_cap="5usd/day"): "pools.p.spend_cap: the price",
    pool("p", URL, price_input=1): "pools.p.price_input: it and price_output",
    pool("p", URL, models=["x"], price_provider="openai"): "pools.p.price_provider: openai lists no model",
    pool('"a b"', URL): "a name has up to",
    ONE_POOL + pool("q", URL): "pools.q.models: another pool has models",
    ONE_POOL + section("tenants.a", budget=5): "tenants.a.budget: expected an amount for a day or a month",
    ONE_POOL + section("tenants.a", budget="5usd/day"): "tenants.a.budget: the price of m is unknown",
    ONE_POOL + section("tenants.a", quota_requests=5): "tenants.a.quota_requests: expected a rate",
    ONE_POOL + section("tenants.a", models=["n"]): "tenants.a.models: no pool serves 'n'",
    ONE_POOL + section("tenants.a", regions=["eu"]): "tenants.a.regions: no pool has",
    ONE_POOL + section("tenants.a", targets=["ttft<1s"]): "tenants.a.targets: target",
    'targets = ["@b:errors<1%"]\n' + ONE_POOL: "targets: target '@b:errors<1%': there is no such tenant",
    ONE_POOL + section("models.m", smaller="n"): "models.m.smaller: no pool serves",
    ONE_POOL + section("ladder", steps=["shed"]): "ladder.steps: a ladder follows",
    ONE_POOL + section("ladder", low="200%"): "ladder.low: it must be below high",
    ONE_POOL + section("server", host="0.0.0.0"): "server.host: beyond loopback",
    ONE_POOL + section("server", host="::"): "server.host: beyond loopback",
    ONE_POOL + section("server", timeout=5): "server.timeout: expected a time",
    ONE_POOL + section("server", tls_cert="nowhere"): "server.tls_cert",
    ONE_POOL + section("valkey", url="valkey://:sk-never-shown@h"): "valkey.url: keep the password out",
    ONE_POOL + section("valkey", url="h:1"): "valkey.url: expected",
}


@pytest.mark.parametrize(("text", "words"), ERROR_BY_FILE.items(), ids=ERROR_BY_FILE.values())
def test_a_bad_setting_names_its_key(cli, text, words):
    Path("g.toml").write_text(text)
    run = cli("serve g.toml --check")
    assert run.code == 2, run.err
    assert words in run.err, run.err
    assert "sk-never-shown" not in run.err, run.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "give either a file of settings or --upstream"),
        ("nowhere.toml", "init --gateway"),
        ("g.toml --slots 3", "--slots goes with --upstream"),
        (f"--upstream {URL} --slots many", "--slots: expected"),
        (f"--upstream {URL} --host 0.0.0.0", "--host: beyond loopback"),
        (f"--upstream {URL} --port 70000", "--port: expected"),
        (f"--upstream {URL} --port 0 --out /dev/null/runs", "cannot write runs"),
    ],
)
def test_a_bad_flag_is_named(cli, flags, words):
    run = cli(f"serve {flags}")
    assert run.code == 2, run.err
    assert words in run.err, run.err


def test_the_template_is_valid_also_with_all_of_it_turned_on(cli):
    assert (cli("init --gateway").code, cli("serve gateway.toml --check").code) == (0, 0)
    Path("all.toml").write_text(re.sub(r"(?m)^# (?=\[|\w+ =)", "", Path("gateway.toml").read_text()))
    assert "Pool spill: 1 backend, rank 2" in cli("serve all.toml --check").err
    assert cli(f"serve --upstream {URL} --host 0.0.0.0 --allow-open --check").code == 0


def test_a_file_with_valkey_is_checked_without_a_server(cli):
    Path("g.toml").write_text(ONE_POOL + section("valkey", url="valkey://h"))
    assert cli("serve g.toml --check").code == 0


def load_with_flags(text, flags="", file="g.toml"):
    path = Path(file)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return load_gateway(path, parse_arguments("serve", SERVE, flags.split())).setup


def test_a_flag_overrides_its_key_and_its_path_counts_from_here():
    text = (
        'targets = ["errors<1%"]\n'
        + ONE_POOL
        + section("server", port=1234, workers=2)
        + section("records", folder="r")
    )
    from_file = load_with_flags(text, file="etc/g.toml")
    assert (from_file.server.port, from_file.records.folder) == (1234, "etc/r")
    assert (from_file.keys, from_file.server.budgets) == ("etc/gateway-keys.json", "etc/gateway-budgets.jsonl")
    overridden = load_with_flags(text, "--port 0 --out r --target ttft.p95<1s", file="etc/g.toml")
    assert overridden.server.port == 0
    assert overridden.server.workers == 2
    assert overridden.records.folder == "r"
    assert overridden.targets == ["ttft.p95<1s"]
    assert load_with_flags(text, "--no-record").records is None


def test_equal_settings_make_equal_setups_wherever_they_came_from():
    spelled_out = (
        pool("p", URL, models=["m"], rank=1)
        + section("server", host="127.0.0.1", port=0, timeout="10m")
        + section("records", rotate="1h")
        + section("tracing", record=True, sample="100%")
        + section("valkey", url="valkey://h", gateways=1)
        + section("tenants.a", priority=0)
    )
    short = ONE_POOL + section("tracing", record=True) + section("valkey", url="valkey://h") + section("tenants.a")
    assert load_with_flags(spelled_out) == load_with_flags(short, "--port 0")


def test_a_setup_reaches_a_worker_unchanged(cli):
    cli("init --gateway")
    setup = load_with_flags(re.sub(r"(?m)^# (?=\[|\w+ =)", "", Path("gateway.toml").read_text()))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(setup), type=GatewaySetup) == setup


def test_keys_can_be_made_where_the_backends_secrets_are_not_set(cli):
    text = pool("p", URL, headers={"x-key": "${NOT_SET}"}) + section("server", keys="k.json") + section("tenants.a")
    Path("g.toml").write_text(text)
    assert cli("keys create g.toml --tenant a").code == 0
    assert Path("k.json").is_file()


@pytest.mark.parametrize("command", ["serve", "keys"])
def test_help_has_an_example_and_imports_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", "-m", "trilemma", command, "--help"]
    run = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "trilemma.gateway.settings" in imported
    assert not imported & {"numpy", "uvloop", "trilemma.assistant.models"}
    assert f"examples:\n  trilemma {command} " in run.stdout


def test_a_worker_imports_nothing_that_only_a_load_test_or_the_main_process_needs():
    code = "import sys, trilemma.gateway.proxy.worker; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    unwanted = {"tomlkit", "valkey", "prometheus_client", "trilemma.loadgen.settings", "trilemma.assistant.pipeline"}
    assert not unwanted.intersection(imported)


def test_targets_of_a_tenant_a_model_and_an_assistant_replace_the_gateways_on_their_metric():
    targets = 'targets = ["ttft.p95<4s", "e2e.p99<30s", "bot:ttft.p95<3s", "fast:ttft.p95<1s"]\n'
    assistant = section("assistants.bot", model="m") + section("assistants.bot.routing", small="fast", hard="why")
    tenants = section("tenants.a") + section("tenants.b", targets=["e2e.p95<60s"])
    setup = load_with_flags(targets + pool("p", URL, models=["m", "fast", "other"]) + assistant + tenants)
    assert setup.tenants["a"].latency_limits_for("other") == LatencyLimits(ttft_s=4, e2e_s=30, miss_share=1 - 0.99)
    assert setup.tenants["b"].latency_limits_for("other") == LatencyLimits(ttft_s=4, e2e_s=60)
    assert setup.tenants["b"].latency_limits_for("m") == LatencyLimits(ttft_s=3, e2e_s=60)
    assert setup.tenants["b"].latency_limits_for("fast") == LatencyLimits(ttft_s=1, e2e_s=60)
