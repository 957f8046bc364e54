"""An assistant's settings, its manual, its example, and the local models that they name."""

import json
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.assistants import MODELS, bot, bot_section
from tests.gateways import pool
from trilemma.assistant.models import Embedder, TextClassifier, find_model_folder, load_classifier, load_embedder
from trilemma.assistant.settings import DEFAULT_EMBEDDER, DEFAULT_RERANKER
from trilemma.errors import InputError

ROOT = Path(__file__).parents[2]
POOL = pool("p", "http://127.0.0.1:1", models=MODELS)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (bot(model="lage"), "bot.model: no pool serves 'lage' for chat; did you mean large?"),
        ("[assistants.bot]\n", "bot.model: name the model"),
        (bot() + bot_section("cahce"), "did you mean cache?"),
        (bot() + bot_section("rules", redact=["emails"]), "did you mean email?"),
        (bot() + bot_section("rules", sensitive=["email"]), "sensitive_model: rules mark text"),
        (bot() + bot_section("rules", block=["x"], patterns={"x": "("}), "not a valid regular expression"),
        (bot() + bot_section("rules", block=["x"], patterns={"x": "a*"}), "matches the empty text"),
        (bot() + bot_section("rules", block=["email"], patterns={"x": "a"}), "x has no effect"),
        (bot() + bot_section("rules", block=["email"], on_failure="skip"), "on_failure is unknown"),
        (bot() + bot_section("guardrail"), "give topics"),
        (
            bot() + bot_section("guardrail", classifier=DEFAULT_RERANKER, labels=["toxic"]),
            "labels: name those of the classifier",
        ),
        (bot() + bot_section("guardrail", classifier="owner/name"), "write hf:owner/name"),
        (bot() + bot_section("routing", small="small"), "say what is too hard"),
        (bot() + bot_section("escalation", avoid="sorry"), "name the small model"),
        (bot() + bot_section("cache", shared=True), "add [valkey]"),
        (bot() + bot_section("cache", semantic=True, calibration="none.json"), "none.json"),
        (bot() + bot_section("scoring", rubric="Kind?"), "give both"),
        (bot() + bot_section("plugins.p"), "give one of"),
        (bot() + bot_section("plugins.p", index="nowhere"), "trilemma index"),
        (bot() + bot_section("plugins.p", function="none.py:f"), "cannot load"),
        (bot() + bot_section("plugins.p", function="os:getcwd"), "must take one argument"),
        (bot() + bot_section("plugins.p", command=["no-such-program"], tool="t"), "is no program"),
        (bot() + bot_section("plugins.p", url="http://h", tool="t", arguments={"q": "{{query}}"}), "no placeholder"),
        (bot() + bot_section("plugins.p", url="http://h", description="Rain."), "routing.picker"),
        (bot() + bot_section("plugins.cache", url="http://h"), "another stage has this name"),
        (bot() + bot_section("stages.mine", function="json:dumps"), "path: it is needed"),
        (bot() + '[tenants.a]\nmodels = ["bot"]\nbudget = "1usd/day"', "the price of large is unknown"),
    ],
)
def test_a_bad_setting_names_its_key_and_the_fix(cli, text, words):
    Path("g.toml").write_text(POOL + text)
    refused = cli("serve g.toml --check")
    assert refused.code == 2, refused.err
    assert words in refused.err, refused.err


def test_a_missing_model_or_extra_gives_the_command(cli, monkeypatch):
    def absent(*_):
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", absent)
    Path("g.toml").write_text(POOL + bot() + bot_section("guardrail", classifier="hf:owner/none"))
    assert "run `hf download owner/none`" in cli("serve g.toml --check").err
    Path("g.toml").write_text(POOL + bot() + bot_section("plugins.p", url="http://h", tool="t"))
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "trilemma.assistant.mcp", raising=False)
    assert "pip install '.[mcp]'" in cli("serve g.toml --check").err


def test_the_manuals_examples_are_valid(cli):
    manual = (ROOT / "docs/guides/assistant.md").read_text()
    Path("plugins.py").write_text(re.findall(r"(?s)```python\n(.*?)```", manual)[0])
    Path("stages.py").write_text("def english_only(request): ...")
    Path("a.md").write_text("A page.")
    cli("index a.md --out index")
    more = "[assistants.help.scoring]\ncites = true\n"
    Path("g.toml").write_text("\n".join([*re.findall(r"(?s)```toml\n(.*?)```", manual), more]))
    checked = cli("serve g.toml --check")
    assert checked.code == 0, checked.err


@pytest.mark.slow
def test_the_example_starts_with_one_command(serve):
    Path("docs").mkdir()
    Path("docs/a.md").write_text("# Budgets\n\nA tenant has a budget.")
    server = serve()
    flags = ["--upstream", server.url, "--model", "m", "--docs", "docs", "--port", "0"]
    with subprocess.Popen(
        [sys.executable, ROOT / "examples/assistant/start.py", *flags], stdout=subprocess.PIPE
    ) as example:
        try:
            body = json.dumps({"model": "docs", "stream": True, "messages": [{"role": "user", "content": "Budgets?"}]})
            with urllib.request.urlopen(
                f"{example.stdout.readline().decode().strip()}/v1/chat/completions", body.encode()
            ) as reply:
                assert b"Budgets (docs/a.md)" in reply.read()
        finally:
            example.terminate()
    assert example.returncode == 0
    assert "A tenant has a budget." in server.calls[0].prompt


def test_the_stored_settings_and_run_still_open(cli):
    shutil.copytree(ROOT / "tests/samples/assistant-v1", "g")
    assert cli("serve g/gateway.toml --check").code == 0
    run = cli("report g/runs/gateway --json")
    assert run.at("assistant.outcomes") == {"small": 1, "large": 1, "cached": 1, "blocked": 1}
    assert run.at("cost_usd.spent") == pytest.approx(0.0407)
    assert run.at("quality.cases") == 3
    assert run.at("assistant.effects.cache.saved_usd") == pytest.approx(0.037 / 4)


@pytest.mark.slow
def test_our_graph_gives_the_scores_on_the_models_own_page():
    question = "How many people live in Berlin?"
    passages = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
    ]
    for model, error in ((TextClassifier(f"{DEFAULT_RERANKER}@float"), 1e-4), (load_classifier(DEFAULT_RERANKER), 0.4)):
        assert [model.logits(question, passage)[0] for passage in passages] == pytest.approx(
            [8.607138, -4.320078], abs=error
        )


@pytest.mark.slow
def test_safetensors_a_folder_and_an_onnx_export_agree():
    text = "A lone \ud800 surrogate, and ünïcode."
    exported = Embedder("hf:Xenova/all-MiniLM-L6-v2")
    exact = Embedder(f"{find_model_folder(DEFAULT_EMBEDDER)}@float")
    assert exact.embed(text) == pytest.approx(exported.embed(text), abs=1e-4)
    assert load_embedder(DEFAULT_EMBEDDER).matches_probe(exported.probe.tolist())


def test_a_model_of_the_wrong_kind_or_a_damaged_one_is_named():
    with pytest.raises(InputError, match="cannot be loaded as a classifier"):
        TextClassifier(DEFAULT_EMBEDDER)
    shutil.copytree(find_model_folder(DEFAULT_EMBEDDER), "m", ignore=lambda *_: ["model.safetensors"])
    Path("m", "model.safetensors").write_bytes(b"torn")
    with pytest.raises(InputError, match="m cannot be loaded as an embedder"):
        Embedder("m")
