import shlex

import pytest

from tests.servers import DONE, closed_port, delta, event
from tests.settings import from_keywords
from trilemma.cli.main import COMMANDS, main
from trilemma.loadgen.endpoint import Endpoint
from trilemma.loadgen.settings import RunSettings

KEY = "sk-live-0123456789abcdef"


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("bench", "name the server"),
        ("bnch URL", "did you mean bench"),
        ("URL", "did you mean bench"),
        ("bench localhost:8000", "must start with http://"),
        ("bench http://localhost:99999", "host or port"),
        ("bench 'http://local host'", "host or port"),
        ("bench http://[::1", "host or port"),
        ("bench URL --rat 5", "did you mean --rate"),
        ("bench URL --rate", "--rate: expected one argument"),
        ("bench URL --rate 0", "--rate: expected a rate above 0"),
        ("bench URL --rate nan", "--rate: expected"),
        ("bench URL --rate 5 --concurrency 2", "exclude each other"),
        ("bench URL --requests 5 --duration 2s", "exclude each other"),
        ("bench URL --arrival constant", "needs --rate"),
        ("bench URL --rate 5 --arrival gamma", "gamma:CV"),
        ("bench URL --duration 60", "with a unit"),
        ("bench URL --requests 1.5", "whole number"),
        ("bench URL --input-tokens 300..100", "100..300"),
        ("bench URL --api chta", "did you mean chat"),
        ("bench URL/v1/completions --api chat", "end the URL at the host"),
        ("bench URL --target ttft.p95", "quotes"),
        ("bench URL --target ttft.p95 1s", "word too many"),
        ("bench URL --price-input 3", "needs --price-output"),
        ("bench URL --model m --max-spend 5", "--price-input"),
        ("bench URL --model m --max-spend 0.00001 --price-input 3 --price-output 15", "less than one request"),
        ("bench URL --header nocolon", "NAME: VALUE"),
        ("bench URL --header 'a: b\r\nc: d'", "line break"),
        ("bench URL --header 'a: ${NOT_SET_ANYWHERE}'", "NOT_SET_ANYWHERE is not set"),
        ("bench URL --body '{broken'", "not valid JSON"),
        ("bench URL --body max_tokens=5", "--output-tokens"),
        ("bench URL --body n=2", "n must be 1"),
        (f"bench URL --body a={'[' * 40}{']' * 40}", "nested more than 32"),
        (f"bench URL --body a={'[' * 9000}{']' * 9000}", "nested more than 32"),
        ("bench URL --ca missing.pem", "No such file"),
        ("bench URL --config missing.toml", "trilemma init"),
        ("bench URL --model m --out /dev/null/run", "--out"),
        (f"bench URL --api-key {KEY}", "did you mean --api-key-env"),
        (f"bench URL --api-key-env {KEY}", "not the key"),
        ("report nowhere", "does not exist"),
        ("report .", "no run.json"),
        ("sim --errors 70% --cuts 70%", "more than 100%"),
        ("sim --port PORT", "--port"),
    ],
    ids=lambda text: text[:50],
)
def test_bad_input_gets_one_line_with_the_fix_before_anything_is_sent(serve, cli, tmp_path, line, fix):
    server = serve()
    run = cli("", *shlex.split(line.replace("URL", server.url).replace("PORT", str(server.port))))
    assert (run.code, run.out, len(run.err.splitlines())) == (2, "", 1)
    assert fix in run.err
    assert KEY not in run.err
    assert (server.connections, list(tmp_path.iterdir())) == (0, [])


def test_json_is_printed_for_an_error_too(cli):
    run = cli("bench nonsense --json")
    assert (run.at("exit_code"), run.at("verdict")) == (2, None)


def test_a_dead_server_stops_a_long_run_early(bench, cli):
    with closed_port() as port:
        run = bench(f"http://127.0.0.1:{port}", "--rate 50 --duration 60s --warmup 10s")
        unnamed = cli(f"bench http://127.0.0.1:{port}")
    assert (run.code, run.at("ending"), unnamed.code) == (4, "hopeless", 4)
    assert len(run.records) < 400
    assert "server is running" in run.warnings["connect"]
    assert "server is running" in unnamed.err


def test_a_refused_key_names_where_it_came_from(serve, bench, monkeypatch):
    server = serve(lambda call: call.answer(401, {"error": {"message": "bad key"}}))
    assert "No key was found" in bench(server.url).warnings["auth"]
    monkeypatch.setenv("TRILEMMA_API_KEY", KEY)
    run = bench(server.url, "--duration 60s")
    assert (run.code, run.at("ending")) == (4, "hopeless")
    assert "came from TRILEMMA_API_KEY" in run.warnings["auth"]


def test_a_wrong_or_missing_model_gets_the_servers_list(serve, bench, cli):
    server = serve(lambda call: call.answer(404, {"error": "no such model"}), models=["llama-3", "qwen"])
    assert "did you mean llama-3" in bench(server.url, "--requests 1 --model llama3").warnings["not_found"]
    unnamed = cli(f"bench {server.url}")
    assert unnamed.code == 2
    assert "--model: the server lists llama-3, qwen" in unnamed.err
    assert "give --model" in cli(f"bench {serve(models=lambda call: call.answer(200, b'<html>')).url}").err


def test_an_existing_run_is_never_overwritten(serve, bench, tmp_path):
    url = serve().url
    bench(url, "--requests 1 --out run")
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    assert bench(url, "--requests 2 --out run").code == 2
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before
    assert bench(url).at("run") != bench(url).at("run")


@pytest.mark.parametrize("status", [200, 401, 429])
@pytest.mark.parametrize("view", ["--json", ""])
def test_no_secret_reaches_a_file_or_the_screen(serve, cli, monkeypatch, tmp_path, status, view):
    secrets = [KEY, "header-secret-1", "query-secret-2", "body-secret-3"]
    monkeypatch.setenv("TRILEMMA_API_KEY", KEY)

    def echo(call):
        said = f"{call.headers['authorization']} {call.headers['x-api-key']} {call.target} {call.json['meta']}"
        if status == 200:
            return call.stream([delta(f"stop: {KEY}", content="a"), event(error={"message": said})])
        return call.answer(status, {"error": said}, x_ratelimit_key=KEY)

    flags = ["--header", f"x-api-key: {secrets[1]}", "--body", f'meta={{"api_key": "{secrets[3]}"}}']
    run = cli(f"bench {serve(echo).url}?key={secrets[2]} --warmup 0 --requests 2 --out run {view}", *flags)
    everything = run.out + run.err + "".join(path.read_text() for path in (tmp_path / "run").iterdir())
    assert "Bearer [hidden] [hidden]" in " ".join(run.err.split())
    assert [secret for secret in secrets if secret in everything] == []


def test_openais_key_goes_only_to_openai_and_this_machine(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    urls = [
        "https://api.openai.com",
        "http://localhost:8000",
        "https://api.openai.com.example",
        "http://api.openai.com",
    ]
    assert [KEY in Endpoint(from_keywords(RunSettings, url=url)).secrets() for url in urls] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("view", ["--json", "--verbose"])
def test_a_servers_text_cannot_act_on_the_terminal(serve, cli, view):
    nasty = "\x1b[2J\x9b31m\x07\x7f\u202e[bold]"

    def script(call):
        if call.number == 0:
            return call.stream([delta(nasty, content="a"), DONE])
        return call.answer(429, {"error": nasty}, x_ratelimit_x="\x9b31m")

    run = cli(f"bench {serve(script, models=[nasty]).url} --warmup 0 --requests 2 --out run {view}")
    again = cli(f"report run {view}")
    assert "[bold]" in run.out
    assert "[bold]" in run.err
    assert (run.out + run.err + again.out + again.err).replace("\n", "").isprintable()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as ended:
        main([command, "--help"])
    assert ended.value.code == 0
    assert f"trilemma {command}" in capsys.readouterr().out
