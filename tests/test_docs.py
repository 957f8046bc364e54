"""The manual's examples: the tutorial runs, and elsewhere commands parse, settings load and links hold."""

import importlib
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.engines import free_port
from trilemma.cli.command import _build_parser
from trilemma.cli.main import COMMANDS, load_command
from trilemma.cli.parser import Parser
from trilemma.project import read_project_file

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
_BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```$")


def blocks(page, *kinds):
    return [(kind, text) for kind, text in _BLOCK.findall(page.read_text()) if kind in kinds]


def parser_of(command):
    module = importlib.import_module(f"trilemma.cli.{COMMANDS[command].module}")
    if hasattr(module, command.upper()):
        return _build_parser(command, load_command(command), show_all=True)
    module.add_arguments(parser := Parser(prog=command))
    return parser


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", _BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_its_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        assert (target := page.parent / name if name else page).exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert {page.name for page in PAGES[1:]} == set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))


def test_every_command_in_the_manual_parses():
    text = "".join(text for page in PAGES for _, text in blocks(page, "sh")).replace("\\\n", " ")
    lines = [shlex.split(line.rstrip("& "), comments=True) for line in re.findall(r"(?m)^trilemma (.*)", text)]
    for command, *words in lines:
        parser_of(command).parse_intermixed_args(["http://localhost:1" if word == "URL" else word for word in words])
    assert len(lines) > 50


def test_every_flag_that_the_manual_names_exists():
    known = {flag for command in COMMANDS for flag in parser_of(command)._option_string_actions}
    of_other_programs = {"--enable-metrics", "--enable-per-request-metrics", "--no-cont-batching"}
    of_other_programs |= {"--enable-trace", "--otlp-traces-endpoint"}
    of_other_programs |= {"--enable-prompt-tokens-details", "--enable-cache-report"}
    named = {flag for page in PAGES for flag in re.findall(r"`(--[a-z-]+[a-z])[` ]", page.read_text())}
    assert named - known == of_other_programs


def test_every_setting_in_the_manual_is_read(cli):
    texts = [text for page in PAGES for _, text in blocks(page, "toml") if "assistants." not in text]
    for text in texts:  # an assistant's are tested with its settings
        Path("own.toml").write_text(text)
        pools = tomllib.loads(text).get("pools", {}).values()
        if any("url" in pool or "urls" in pool for pool in pools):
            assert cli("serve own.toml --check").code == 0, text
        else:
            read_project_file(Path("own.toml"))
    assert len(texts) > 10


def test_the_reference_names_every_command():
    assert set(re.findall(r"(?m)^\| `(\w+)", (ROOT / "docs/reference.md").read_text())) >= set(COMMANDS)


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    ports, servers, said = {own: str(free_port()) for own in ("8000", "8001", "8080")}, [], {}
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    try:
        for kind, text in blocks(ROOT / "docs/tutorial.md", "sh", "toml"):
            text = re.sub("|".join(ports), lambda found: ports[found[0]], text)
            if kind == "toml":
                Path("trilemma.toml").write_text(text)
                continue
            for line in text.splitlines():
                words = shlex.split(line.rstrip("& "), comments=True)
                if line.endswith("&"):
                    servers.append(subprocess.Popen(words, env=env, stdout=subprocess.PIPE))
                    assert b"http://" in servers[-1].stdout.readline()
                    continue
                done = subprocess.run(words, env=env, capture_output=True, text=True)
                # On a busy machine a verdict may be undecided, and two servers may change places.
                allowed = (1, 3) if "exits with 1" in line or words[1] == "compare" else (3,)
                assert done.returncode in (*allowed, *[0] * ("exits with 1" not in line)), done.stdout + done.stderr
                said[words[1]] = done.stdout
    finally:
        for server in servers:
            server.terminate()
            server.communicate()
    assert "replicas needed" in said["size"] and "shed" in said["bench"]
    assert "<h2>Latency</h2>" in Path("first.html").read_text()
