"""A trilemma.toml that was only found gets no variable or private file, and runs no code, until it is approved."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

import trilemma
from trilemma.loadgen.endpoint import Endpoint

SECRET = "made-up-111"
ONE_REQUEST = "--model m --requests 1 --warmup 0 --json"
REMOTE = 'url = "https://llm.example"'
SCORER = 'import pathlib\npathlib.Path("ran").touch()\ndef score(answer, row):\n    return True\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A cloned folder, beside the user's own files. Nothing here may look up a host beyond this machine."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("MINE", SECRET)
    for name in ("prompts.txt", ".env", "../private.txt"):
        Path(name).write_text("a line\n")
    Path("../private.json").write_text('{"q": "{{prompt}}"}')
    Path("link.txt").symlink_to("../private.txt")
    Path("golden.jsonl").write_text('{"prompt": "2+2", "expected": "4"}\n')
    Path("checks.py").write_text(SCORER)


@pytest.fixture
def refusal(cli, monkeypatch):
    """The error of a command that must stop before it plans anything."""

    def run(config, line="bench", *more):
        monkeypatch.setattr(Endpoint, "__init__", lambda *_: pytest.fail("the command went on"))
        Path("trilemma.toml").write_text(config)
        result = cli(line, *more)
        assert result.code == 2 and "add --config trilemma.toml" in result.err, result.err
        assert SECRET not in result.err
        return result.err

    return run


@pytest.fixture
def answer(monkeypatch):
    def type_in(text):
        monkeypatch.setattr("trilemma.cli.approval._is_terminal", lambda: True)
        monkeypatch.setattr("sys.stdin", io.StringIO(text))

    return type_in


def with_key(url, more=""):
    Path("trilemma.toml").write_text(f'[endpoint]\nurl = "{url}"\napi_key_env = "MINE"\n{more}')


@pytest.mark.parametrize(
    ("config", "variables", "named"),
    [
        (f'{REMOTE}\napi_key_env = "MINE"', {}, "send the variable MINE to https://llm.example"),
        (f'{REMOTE}\nheaders = {{ x = "a ${{MINE}}" }}', {}, "send the variable MINE to https://llm.example"),
        (REMOTE, {"TRILEMMA_API_KEY": SECRET}, "the variable TRILEMMA_API_KEY to https://llm.example"),
        ('url = "http://127.0.0.1:9"', {"OPENAI_API_KEY": SECRET}, "OPENAI_API_KEY to http://127.0.0.1:9"),
        (f'{REMOTE}\napi = "bedrock"', {}, "your AWS credentials to https://llm.example"),
        (f'{REMOTE}\napi = "vertex"', {}, "your Google Cloud project and credentials"),
        (REMOTE, {"HTTPS_PROXY": f"http://me:{SECRET}@127.0.0.1:9"}, "the login in HTTPS_PROXY"),
        (f'{REMOTE}\n[traffic]\nprompts = "prompts.txt"', {}, "prompts.txt to https://llm.example"),
        (f'{REMOTE}\n[segments.a]\ngolden = "golden.jsonl"', {}, "golden.jsonl to https://llm.example"),
    ],
)
@pytest.mark.parametrize("line", ["bench", "sweep", "compare --variant other"])
def test_the_files_own_host_gets_nothing_of_the_users(refusal, monkeypatch, config, variables, named, line):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert named in refusal(f"[endpoint]\n{config}", line)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ('[endpoint]\napi_key_env = "MINE"', "the variable MINE to http://127.0.0.1:9"),
        ('[endpoint]\nheaders = { x = "${MINE}" }', "the variable MINE"),
        ('[endpoint]\napi = "bedrock"', "your AWS credentials"),
        ('[traffic]\nprompts = "../private.txt"', "private.txt"),
        ('[traffic]\nprompts = "link.txt"', "private.txt"),
        ('[segments.a]\nprompts = ".env"', ".env"),
        ('[template]\nrequest = "../private.json"\nreply_text = "a"', "private.json"),
        ('[traffic]\ntokenizer = "hf:some/model"', "hf:some/model"),
        ('[run]\nray = "127.0.0.1:9"', "the Ray cluster 127.0.0.1:9"),
        ('[golden]\nfile = "golden.jsonl"\nscorer = "checks.py:score"', "run the Python code checks.py:score"),
        ('[segments.a]\ngolden = "golden.jsonl"\nscorer = "checks:score"', "run the Python code checks:score"),
        ('[golden]\nfile = "golden.jsonl"\njudge = "https://judge.example"', "judge at https://judge.example"),
        (
            '[golden]\nfile = "golden.jsonl"\njudge = "http://127.0.0.1:7"\njudge_key_env = "MINE"',
            "the variable MINE to http://127.0.0.1:7",
        ),
    ],
)
@pytest.mark.parametrize("line", ["bench", "predict twin.json --verify", "compare --variant other"])
def test_naming_the_host_does_not_approve_the_rest(refusal, config, named, line):
    assert named in refusal(config, line, "http://127.0.0.1:9")
    assert not Path("ran").exists()


def test_a_variable_named_by_a_flag_does_not_go_to_the_files_host(refusal):
    assert "MINE to https://llm.example" in refusal(f"[endpoint]\n{REMOTE}", "bench --api-key-env MINE")
    assert "MINE to https://llm.example" in refusal(f"[endpoint]\n{REMOTE}", "bench --header", "x: ${MINE}")


def test_a_variant_is_checked_as_it_would_be_sent(refusal):
    config = f'[variants.a]\n[variants.b]\n{REMOTE}\napi_key_env = "MINE"'
    assert "MINE to https://llm.example" in refusal(config, "compare http://127.0.0.1:9")
    variants = ["--variant", "a url=http://127.0.0.1:9", "--variant", "b url=http://127.0.0.1:7"]
    error = refusal('[endpoint]\nheaders = { x = "${MINE}" }', "compare", *variants)
    assert "MINE to http://127.0.0.1:9" in error and "127.0.0.1:7" not in error


def test_the_file_cannot_vouch_for_a_host_that_gets_the_users_key(refusal, monkeypatch):
    monkeypatch.setenv("TRILEMMA_API_KEY", SECRET)
    assert "certificates in ca.pem" in refusal('[endpoint]\nca = "ca.pem"', "bench https://127.0.0.1:9")


def test_commands_without_a_server_ask_only_about_code(refusal, cli):
    assert "Ray cluster" in refusal('[run]\nray = "127.0.0.1:9"', "frontier twin.json")
    scored = '[golden]\nfile = "golden.jsonl"\nscorer = "checks.py:score"'
    assert "checks.py" in refusal(scored, "bench http://127.0.0.1:9 --dry-run")
    with_key("https://llm.example", scored)
    assert cli("explain --formula a --stage a=20ms").code == 0
    for line in ("size missing.json --rate 1", "predict missing.json --rate 1"):
        assert "missing.json" in cli(line).err
    assert not Path("ran").exists()


def test_a_dry_run_shows_an_unapproved_files_requests(cli):
    with_key("https://llm.example")
    assert cli(f"bench --dry-run {ONE_REQUEST}").code == 0


def test_a_file_that_needs_nothing_just_works(cli, serve):
    server = serve()
    Path("trilemma.toml").write_text(
        f'[endpoint]\nurl = "{server.url}"\nheaders = {{ x-team = "a" }}\n[traffic]\nprompts = "prompts.txt"'
    )
    assert cli(f"bench {ONE_REQUEST}").code == 0
    assert server.calls[-1].prompt == "a line"


def test_what_the_user_types_needs_no_approval(cli, serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("TRILEMMA_API_KEY", "typed-key")
    with_key("https://llm.example", 'api = "chat"\nheaders = { y = "${MINE}" }')
    flags = ["--golden", "golden.jsonl", "--scorer", "checks.py:score"]
    assert cli(f"bench {server.url} {ONE_REQUEST}", *flags).code == 0
    assert server.calls[-1].headers["authorization"] == "Bearer typed-key"
    assert SECRET not in str(server.calls[-1].headers)


def test_naming_the_file_approves_it_for_that_command(cli, serve):
    server = serve()
    with_key(server.url)
    assert cli(f"bench --config trilemma.toml {ONE_REQUEST}").code == 0
    assert server.calls[-1].headers["authorization"] == f"Bearer {SECRET}"
    assert cli(f"bench {ONE_REQUEST}").code == 2


def test_python_reads_no_file_that_it_was_not_given(serve):
    server = serve()
    with_key(server.url)
    trilemma.bench(server.url, model="m", requests=1, warmup=0)
    assert "authorization" not in server.calls[-1].headers


@pytest.mark.parametrize("typed", ["n\n", "\n", "", "yes please\n"])
def test_only_yes_approves(cli, serve, answer, typed):
    server = serve()
    with_key(server.url)
    answer(typed)
    result = cli(f"bench {ONE_REQUEST}")
    assert (result.code, server.calls, Path("../state").exists()) == (2, [], False)
    assert f"send the variable MINE to {server.url}" in result.err


def test_an_approval_is_tied_to_the_place_the_host_and_the_variable(cli, serve, answer, monkeypatch):
    server = serve()
    with_key(server.url)
    answer("y\n")
    assert cli(f"bench {ONE_REQUEST}").code == 0
    with_key(server.url, 'timeout = "9s"')
    again = cli(f"bench {ONE_REQUEST}")
    assert again.code == 0 and "Allow" not in again.err

    with_key(server.url, 'headers = { x = "${HOME}" }')
    more = cli(f"bench {ONE_REQUEST}")
    assert more.code == 2 and "HOME" in more.err and "MINE" not in more.err
    with_key(serve().url)
    assert cli(f"bench {ONE_REQUEST}").code == 2

    with_key(server.url)
    Path("../other").mkdir()
    monkeypatch.chdir("../other")
    Path("trilemma.toml").symlink_to("../project/trilemma.toml")
    assert cli(f"bench {ONE_REQUEST}").code == 2


@pytest.mark.parametrize("content", ["", "[]", '{"approved": 1}', '{"approved": [[]]}'])
def test_a_damaged_record_approves_nothing(cli, serve, answer, content):
    with_key(serve().url)
    answer("y\n")
    cli(f"bench {ONE_REQUEST}")
    next(Path("../state").rglob("*.json")).write_text(content)
    assert cli(f"bench {ONE_REQUEST}").code == 2


@pytest.mark.parametrize("state", ["relative", os.devnull])
def test_an_approval_that_cannot_be_kept_holds_once(cli, serve, answer, monkeypatch, state):
    monkeypatch.setenv("XDG_STATE_HOME", state)
    with_key(serve().url)
    answer("y\n")
    result = cli(f"bench {ONE_REQUEST}")
    assert result.code == 0 and "this command only" in result.err
    assert cli(f"bench {ONE_REQUEST}").code == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_is_asked_and_a_pipe_is_not(serve):
    server = serve()
    with_key(server.url)
    command = [sys.executable, "-m", "trilemma", "bench", *ONE_REQUEST.split()]
    assert subprocess.run(command, input=b"y\n", capture_output=True, timeout=120).returncode == 2
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, b"y\n")
        subprocess.run(command, stdin=terminal, stderr=terminal, stdout=subprocess.DEVNULL, timeout=120)
        assert b"[y/N]" in os.read(keyboard, 10_000)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert server.calls[-1].headers["authorization"] == f"Bearer {SECRET}"
