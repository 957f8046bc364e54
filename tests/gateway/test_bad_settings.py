"""Settings and flags that are wrong get an error that names them."""

import re
from pathlib import Path

import pytest

from tests.gateways import pool, section
from trilemma.jobs.serving.sections import Section

URL = "http://127.0.0.1:9"
ONE = pool("p", URL, models=["m"])
SETTINGS = {
    "": "names no back end",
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
    ONE + pool("q", URL): "pools.q.models: another pool has models",
    ONE + section("tenants.a", budget=5): "tenants.a.budget: expected an amount for a day or a month",
    ONE + section("tenants.a", budget="5usd/day"): "tenants.a.budget: the price of m is unknown",
    ONE + section("tenants.a", quota_requests=5): "tenants.a.quota_requests: expected a rate",
    ONE + section("tenants.a", models=["n"]): "tenants.a.models: no pool serves 'n'",
    ONE + section("tenants.a", regions=["eu"]): "tenants.a.regions: no pool has",
    ONE + section("tenants.a", targets=["ttft<1s"]): "tenants.a.targets: target",
    'targets = ["@b:errors<1%"]\n' + ONE: "targets: target '@b:errors<1%': there is no such tenant",
    ONE + section("models.m", smaller="n"): "models.m.smaller: no pool serves",
    ONE + section("ladder", steps=["shed"]): "ladder.steps: a ladder follows",
    ONE + section("ladder", low="200%"): "ladder.low: it must be below high",
    ONE + section("server", host="0.0.0.0"): "server.host: beyond loopback",
    ONE + section("server", host="::"): "server.host: beyond loopback",
    ONE + section("server", timeout=5): "server.timeout: expected a time",
    ONE + section("server", tls_cert="nowhere"): "server.tls_cert",
    ONE + section("valkey", url="valkey://:sk-never-shown@h"): "valkey.url: keep the password out",
    ONE + section("valkey", url="h:1"): "valkey.url: expected",
}


@pytest.mark.parametrize(("text", "words"), SETTINGS.items(), ids=SETTINGS.values())
def test_a_bad_setting_names_its_key(cli, text, words):
    Path("g.toml").write_text(text)
    run = cli("serve g.toml --check")
    assert (run.code, words in run.err, "sk-never-shown" in run.err) == (2, True, False), run.err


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
    assert (run.code, words in run.err) == (2, True), run.err


def test_the_template_is_valid_also_with_all_of_it_turned_on(cli):
    assert (cli("init --gateway").code, cli("serve gateway.toml --check").code) == (0, 0)
    Path("all.toml").write_text(re.sub(r"(?m)^# (?=\[|\w+ =)", "", Path("gateway.toml").read_text()))
    assert "Pool spill: 1 back end, rank 2" in cli("serve all.toml --check").err
    assert cli(f"serve --upstream {URL} --host 0.0.0.0 --allow-open --check").code == 0


def test_the_manuals_examples_are_valid_and_it_names_every_setting(cli, monkeypatch):
    manual = Path(__file__).parents[2] / "docs"
    asked = set()
    done = Section.done
    monkeypatch.setattr(Section, "done", lambda self: (asked.update(self._asked), done(self)))
    examples = re.findall(r"(?s)```toml\n(.*?)```", (manual / "gateway.md").read_text())
    for text in (*examples, ONE + section("valkey", url="valkey://h")):
        Path("g.toml").write_text(text)
        assert cli("serve g.toml --check").code == 0
    assert asked - set(re.findall(r"[`\[](\w+)", (manual / "gateway-settings.md").read_text())) == set()
