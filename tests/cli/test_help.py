"""The help is short, and another tool's flag leads to ours."""

import re

import pytest

from trilemma.cli.main import COMMANDS, main


def help_text(capsys, monkeypatch, command, flag):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit) as stop:
        main([command, flag])
    assert stop.value.code == 0
    return capsys.readouterr().out


def listed_flags(text):
    return set(re.findall(r"(?m)^  (--[\w-]+)", text))


@pytest.mark.parametrize("command", ["bench", "sweep", "compare", "predict", "size", "frontier", "report", "explain"])
def test_help_shows_the_common_flags_with_an_example_and_help_all_the_rest(capsys, monkeypatch, command):
    short = help_text(capsys, monkeypatch, command, "--help")
    full = help_text(capsys, monkeypatch, command, "--help-all")
    assert 10 <= len(listed_flags(short)) <= 27
    assert listed_flags(short) < listed_flags(full)
    assert f"  trilemma {command} " in short and "--help-all" in short
    assert max(map(len, short.splitlines())) <= 80


@pytest.mark.parametrize(
    ("command", "peer_flag", "advice"),
    [
        ("bench", "--request-rate 5", "did you mean --rate?"),
        ("bench", "--request_rate=5", "did you mean --rate?"),
        ("bench", "--num-prompts 100", "did you mean --requests?"),
        ("bench", "--isl 100", "did you mean --input-tokens?"),
        ("size", "--osl 100", "did you mean --output-tokens?"),
        ("bench", "--max-concurrency 8", "did you mean --concurrency?"),
        ("sweep", "--random-input-len 8", "did you mean --input-tokens?"),
        ("bench", "--base-url http://localhost:1", "give the URL after the command"),
        ("bench", "--api-key sk-secret", "did you mean --api-key-env?"),
        ("bench", "--ratte 5", "did you mean --rate?"),
        ("sweep", "--request-rate 5", "--help-all"),
    ],
)
def test_another_tools_flag_gets_the_right_suggestion(cli, command, peer_flag, advice):
    result = cli(f"{command} {peer_flag}")
    assert result.code == 2
    assert advice in result.err and "sk-secret" not in result.err


def test_the_first_help_lists_every_command_within_80_columns(cli):
    text = cli("--help").out
    assert set(re.findall(r"(?m)^  ([a-z]+)  ", text)) == set(COMMANDS)
    assert max(map(len, text.splitlines())) <= 80
