"""The manual: its first guide runs, its commands parse, its settings load, and its links and reference are current."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from scripts.generate_reference import FOLDER, render_pages
from tests.engines import free_port
from trilemma.cli.command import parse_arguments
from trilemma.cli.main import COMMANDS, load_command
from trilemma.project import read_project_file

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_CODE_BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```$")
_FLAGS_OF_OTHER_PROGRAMS = {
    "--burstiness",
    "--enable-cache-report",
    "--enable-metrics",
    "--enable-per-request-metrics",
    "--enable-prompt-tokens-details",
    "--enable-trace",
    "--goodput",
    "--no-cont-batching",
    "--num-prompts",
    "--otlp-traces-endpoint",
    "--random-input-len",
    "--random-output-len",
    "--request-rate",
}


def page_name(page):
    return str(page.relative_to(ROOT))


def code_blocks(page, *languages):
    return [(language, text) for language, text in _CODE_BLOCK.findall(page.read_text()) if language in languages]


def shell_lines(text):
    return text.replace("\\\n", " ").splitlines()


def split_words(line):
    return [word for word in shlex.split(line, comments=True) if word != "&"]


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", _CODE_BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_every_link_leads_somewhere(page):
    for link in set(re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page_name(page) for page in PAGES[1:]}


def test_every_page_that_the_source_names_exists():
    named = set()
    for file in [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.toml"), ROOT / "Dockerfile"]:
        named.update(re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text()))
    assert named
    assert named <= {page_name(page) for page in PAGES}


def test_the_generated_reference_is_current():
    stale = [name for name, text in render_pages().items() if (FOLDER / name).read_text(encoding="utf-8") != text]
    assert not stale, "run `make docs`"


def test_every_command_in_the_manual_parses():
    lines = [line for page in PAGES for _, text in code_blocks(page, "sh") for line in shell_lines(text)]
    commands = [split_words(line)[1:] for line in lines if line.startswith("trilemma ")]
    assert len(commands) > 40
    for name, *words in commands:
        parse_arguments(name, load_command(name), ["http://localhost:1" if word == "URL" else word for word in words])


def test_every_flag_that_the_manual_names_exists():
    known = {"--help", "--help-all"}
    for name in COMMANDS:
        for field in load_command(name).flag_fields():
            known |= {field.flag, field.flag.replace("--", "--no-")}
    named = {flag for page in PAGES for flag in re.findall(r"`(--[a-z-]+[a-z])[` ]", page.read_text())}
    assert named - known <= _FLAGS_OF_OTHER_PROGRAMS


def test_every_settings_file_in_the_manual_loads(cli):
    texts = [text for page in PAGES for _, text in code_blocks(page, "toml")]
    assert len(texts) > 8
    for text in texts:
        document = tomllib.loads(text)
        if "assistants" in document or list(document) == ["tenants"]:  # the assistant's tests load these
            continue
        Path("example.toml").write_text(text)
        if any("url" in pool or "urls" in pool for pool in document.get("pools", {}).values()):
            outcome = cli("serve example.toml --check")
            assert outcome.code == 0, outcome.err
        else:
            read_project_file(Path("example.toml"))


@pytest.mark.slow
def test_the_first_guide_runs_as_it_is_written():
    port = str(free_port())
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    servers = []
    output = ""
    try:
        for language, text in code_blocks(ROOT / "docs/guides/benchmark.md", "sh", "toml"):
            text = text.replace("8000", port)
            if language == "toml":
                Path("trilemma.toml").write_text(text)
                continue
            for line in shell_lines(text):
                if line.endswith("&"):
                    servers.append(subprocess.Popen(split_words(line), env=environment, stdout=subprocess.PIPE))
                    assert b"http://" in servers[-1].stdout.readline()
                    continue
                finished = subprocess.run(split_words(line), env=environment, capture_output=True, text=True)
                expected = 1 if "exits with 1" in line else 0
                # On a busy machine, a verdict may be undecided.
                assert finished.returncode in (expected, 3), finished.stdout + finished.stderr
                output += finished.stdout
    finally:
        for server in servers:
            server.terminate()
            server.communicate()
    assert "a month" in output
    assert "rag" in output
    assert "<h2>Latency</h2>" in Path("first.html").read_text()
