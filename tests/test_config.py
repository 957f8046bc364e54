import re
from pathlib import Path

import pytest

from trilemma.errors import InputError
from trilemma.jobs.config import read_config, template
from trilemma.jobs.options import BY_KEY
from trilemma.jobs.settings import Settings, from_flags
from trilemma.jobs.traffic import Workload

FILE = Path("trilemma.toml")


def test_init_writes_a_file_that_runs_and_never_overwrites_it(serve, cli):
    assert cli("init").code == 0
    FILE.write_text(FILE.read_text().replace("http://localhost:8000", serve().url))
    run = cli("bench --requests 5 --warmup 0 --json")
    assert (run.at("requests.ok"), run.at("settings.rate"), run.at("targets.0.target")) == (5, 20, "ttft.p95<1.5s")
    assert cli("init").code == 2
    assert "localhost" not in FILE.read_text()


def test_every_commented_line_of_the_template_is_valid():
    FILE.write_text(re.sub(r"(?m)^# (\w+ = |\[)", r"\1", template()))
    entries = read_config(FILE)
    assert set(entries) == set(BY_KEY)
    assert [name for name, _ in entries.pop("segments")[1]] == ["chat", "rag"]
    assert [name for name, _ in entries.pop("variants")[1]] == ["current", "smaller"]
    assert [name for key in ("pools", "tiers") for name, _ in entries.pop(key)[1]] == ["gpu", "spill", "vector-store"]
    assert None not in [BY_KEY[key].parse(text) for key, (_, texts) in entries.items() for text in texts]


def test_a_flag_overrides_the_file_and_its_rivals():
    FILE.write_text('targets = ["errors<1%"]\n[traffic]\nrate = 5\narrival = "constant"\nrequests = 9\nseed = 4\n')
    settings = Settings(from_flags({"concurrency": ["2"], "duration": ["3s"], "targets": ["e2e.max<1s"]}), FILE)
    traffic = Workload(settings).traffic
    assert (traffic.rate, traffic.concurrency, traffic.window.requests, traffic.seed) == (None, 2, None, 4)
    assert [target.text for target in settings["targets"]] == ["e2e.max<1s"]


def test_the_files_key_is_not_sent_to_another_server():
    FILE.write_text('[endpoint]\nurl = "https://a.example"\napi_key_env = "A"\nheaders = { x-key = "secret" }\n')
    notes = []
    same, other = (
        Settings(from_flags({"url": [url]}), FILE, notes.append)
        for url in ("https://a.example/v1", "https://b.example")
    )
    assert (same["api_key_env"], other["api_key_env"], other["headers"], len(notes)) == ("A", None, [], 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(encoding, newline):
    FILE.write_text('[endpoint]\nmodel = "modèle"\n', encoding=encoding, newline=newline)
    assert Settings({}, FILE)["model"] == "modèle"


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("[traffic]\nrat = 5", "traffic.rat is unknown; did you mean rate"),
        ("[trafic]\nrate = 5", "did you mean traffic"),
        ("rate = 5", r"write rate under \[traffic\]"),
        ("[traffic]\ninput-tokens = 5", "write input_tokens"),
        ('[traffic]\ntargets = ["errors<1%"]', "at the top"),
        ('[endpoint]\napi_key = "sk-1"', "api_key_env"),
        ("[traffic]\nduration = 60", "traffic.duration: expected a time with a unit"),
        ("[traffic]\nduration = 60s", "line 2.*need quotes"),
        ("[traffic]\nrate = [5]", "traffic.rate: expected a value like 20"),
        ("[traffic]\nrate = true", "traffic.rate: expected"),
        ("[traffic]\nrate = 5\nconcurrency = 2", "exclude each other"),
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
        Settings({}, FILE)


def test_a_segments_or_a_templates_secret_stays_with_its_server():
    FILE.write_text(
        '[endpoint]\nurl = "https://a.example"\n[segments.s]\nbody = { access_token = "hush", top_p = 1 }\n'
        '[template]\nrequest = { q = "{{prompt}}", api_key = "hush" }\nreply_text = "a"'
    )
    settings = Settings(from_flags({"url": ["https://b.example"]}), FILE, lambda _: None)
    assert (settings.segments[0]["body"], settings["request_template"]) == ([{"top_p": 1}], {"q": "{{prompt}}"})


def test_a_window_flag_does_not_discard_the_files_stages():
    FILE.write_text('[traffic]\nstages = ["5 for 1s", "9 for 1s"]')
    with pytest.raises(InputError, match="exclude each other"):
        Settings(from_flags({"duration": ["5s"]}), FILE)
