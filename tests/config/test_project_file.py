"""trilemma.toml, and how flags are laid over it."""

import re
from pathlib import Path

import pytest

from tests.settings import from_flags
from trilemma.config.values import Scope
from trilemma.errors import InputError
from trilemma.project import PROJECT_FIELDS, read_project_file, render_project_template

FILE = Path("trilemma.toml")


def test_init_writes_a_file_that_runs_and_never_overwrites_it(serve, cli):
    assert cli("init").code == 0
    FILE.write_text(FILE.read_text().replace("http://localhost:8000", serve().url))
    run = cli("bench --requests 5 --warmup 0 --json")
    assert (run.at("requests.ok"), run.at("settings.rate"), run.at("targets.0.target")) == (5, 20, "ttft.p95<1.5s")
    assert cli("init").code == 2
    assert "localhost" not in FILE.read_text()


def test_every_commented_line_of_the_template_is_valid():
    FILE.write_text(re.sub(r"(?m)^# (\w+ = |\[)", r"\1", render_project_template()))
    layer = read_project_file(FILE)
    assert set(layer) == {field for field in PROJECT_FIELDS if Scope.RUN in field.scopes}
    values = {field.name: entry.value for field, entry in layer.entries.items()}
    assert [part.name for part in values["segments"]] == ["chat", "rag"]
    assert [part.name for part in values["variants"]] == ["current", "smaller"]
    assert [part.name for part in (*values["pools"], *values["tiers"])] == ["gpu", "spill", "vector-store"]
    assert None not in values.values()


def test_a_flag_overrides_the_file_and_what_it_excludes():
    FILE.write_text('targets = ["errors<1%"]\n[traffic]\nrate = 5\narrival = "constant"\nrequests = 9\nseed = 4\n')
    settings = from_flags("--concurrency 2 --duration 3s --target e2e.max<1s", FILE)
    traffic = settings.traffic
    assert (traffic.rate, traffic.concurrency, traffic.requests, traffic.seed) == (None, 2, None, 4)
    assert [target.text for target in settings.slo.targets] == ["e2e.max<1s"]


def test_the_files_key_is_not_sent_to_another_server():
    FILE.write_text('[endpoint]\nurl = "https://a.example"\napi_key_env = "A"\nheaders = { x-key = "secret" }\n')
    notes = []
    same = from_flags("https://a.example/v1", FILE, notes.append).endpoint
    other = from_flags("https://b.example", FILE, notes.append).endpoint
    assert (same.api_key_env, other.api_key_env, other.headers, len(notes)) == ("A", None, (), 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(encoding, newline):
    FILE.write_text('[endpoint]\nmodel = "modèle"\n', encoding=encoding, newline=newline)
    assert from_flags("", FILE).endpoint.model == "modèle"


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("[traffic]\nrat = 5", "traffic.rat is unknown; did you mean rate"),
        ("[trafic]\nrate = 5", "did you mean traffic"),
        ("rate = 5", r"write rate under \[traffic\]"),
        ("[traffic]\ninput-tokens = 5", "write input_tokens"),
        ('[traffic]\ntargets = ["errors<1%"]', "at the top"),
        ('[endpoint]\napi_key = "sk-1"', "api_key_env"),
        ('[traffic]\napi_key = "sk-1"', "endpoint.api_key_env"),
        ("[traffic]\nduration = 60", "traffic.duration: expected a time with a unit"),
        ("[traffic]\nduration = 60s", "line 2.*need quotes"),
        ("[traffic]\nrate = [5]", "traffic.rate: expected a value like 20"),
        ("[traffic]\nrate = true", "traffic.rate: expected"),
        ("[traffic]\nrate = nan", "traffic.rate: expected"),
        ("[traffic]\nrequests = 2.5", "traffic.requests: expected a whole number"),
        ("[traffic]\nshared_prefix = 0.5", "traffic.shared_prefix: expected a share"),
        ("[traffic]\nrate = 5\nconcurrency = 2", "exclude each other"),
        ('share = "50%"', "share is unknown"),
        ('targets = ["ttft<1s"]', "targets: target 'ttft<1s'"),
        ("traffic = 5", "must be a section"),
        ("version = 2", "upgrade"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a" + ".a" * 50_000 + " = 1", "nested too deeply"),
        ("#" * 1_000_001, "limit of 1 MB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_file_names_the_place_and_the_fix(text, fix):
    FILE.write_text(text)
    with pytest.raises(InputError, match=f"trilemma.toml.*{fix}"):
        from_flags("", FILE)


def test_a_segments_or_a_templates_secret_stays_with_its_server():
    FILE.write_text(
        '[endpoint]\nurl = "https://a.example"\n[segments.s]\nbody = { access_token = "hush", top_p = 1 }\n'
        '[template]\nrequest = { q = "{{prompt}}", api_key = "hush" }\nreply_text = "a"'
    )
    settings = from_flags("https://b.example", FILE)
    assert settings.segments[0].endpoint.body == ({"top_p": 1},)
    assert settings.template.request.body == {"q": "{{prompt}}"}


def test_a_duration_does_not_discard_the_files_stages():
    FILE.write_text('[traffic]\nstages = ["5 for 1s", "9 for 1s"]')
    with pytest.raises(InputError, match="exclude each other"):
        from_flags("--duration 5s", FILE)


def test_paths_count_from_the_files_folder():
    config = Path("project/settings.toml")
    config.parent.mkdir()
    Path("project/body.json").write_text('{"q": "{{prompt}}"}')
    config.write_text(
        '[traffic]\ntokenizer = "hf:gpt2"\n[golden]\nfile = "g.csv"\nscorer = "checks.py:score"\n'
        '[template]\nrequest = "body.json"\nreply_text = "a"\n[segments.s]\nprompts = "/data/p.txt"\n[segments.t]\n'
    )
    settings = from_flags("", config)
    assert (settings.golden.file, settings.golden.scorer) == (Path("project/g.csv"), "project/checks.py:score")
    assert (settings.traffic.tokenizer, settings.template.request.file) == ("hf:gpt2", Path("project/body.json"))
    assert [segment.prompt_source for segment in settings.segments] == [Path("/data/p.txt"), Path("project/g.csv")]
