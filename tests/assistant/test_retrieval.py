"""The command and the search, with the real models."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from trilemma.assistant import index_files, search
from trilemma.assistant.models import load_classifier
from trilemma.assistant.request import Principal
from trilemma.assistant.search import RetrievedPassage, SearchIndex, rerank
from trilemma.assistant.settings import DEFAULT_RERANKER
from trilemma.errors import InputError

SAMPLE = Path(__file__).parents[1] / "samples/index-v1"
INDEX = Path("index")
ANYONE = Principal("", frozenset(), {})
FILES = {
    "leave.md": "# Leave\n\n## Holidays\n\nStaff get 25 days off a year.\n\n## Illness\n\nCall in before nine.",
    "it/errors.txt": "Code ZX4471 means that the toner is empty.",
    "it/network.html": "<title>Network</title><p>The wireless password is on the fridge.",
}
# It kills itself at the given call of os.fsync, which comes just before and just after each file is put in place.
KILLED = """
import itertools, os, signal, sys
from trilemma.cli.main import main
from trilemma.assistant import indexing
indexing.SAVE_INTERVAL_S = 0
calls = itertools.count(1)
os.fsync = lambda _: next(calls) == int(sys.argv[1]) and os.kill(os.getpid(), signal.SIGKILL)
main(["index", "docs", "--out", "index"])
"""


@pytest.fixture(autouse=True)
def docs(clean_room):
    Path("docs/it").mkdir(parents=True)
    for name, text in FILES.items():
        Path("docs", name).write_text(text)


def ask(index, question, reader=ANYONE):
    return index.search(question, index.embedder.embed(question), reader, 10)


def version_of(folder):
    return index_files.read_index_manifest(folder).version


def counts(outcome):
    return {key: outcome.at(key) for key in ("added", "changed", "unchanged", "removed", "embedded") if outcome.at(key)}


@pytest.mark.slow
def test_it_finds_by_meaning_and_by_keyword(cli):
    assert "3 added" in cli("index --out index", Path("docs").absolute()).out
    assert cli("index --out index --search", "How much vacation?").out.startswith("1. Leave > Holidays (docs/leave.md)")
    best = cli("index --out index --search zx4471 --reranker --passages 1 --json").at("passages")
    assert [passage["source"] for passage in best] == ["docs/it/errors.txt"]


def test_metadata_filters(cli):
    cli("index docs/it --out index --metadata team=it")
    cli("index docs/leave.md --out index --metadata team=hr")
    passages = cli("index --out index --search toner --metadata team=hr --metadata team=x --json").at("passages")
    assert {passage["source"] for passage in passages} == {"leave.md"}


def test_only_changes_are_embedded_and_move_the_version(cli):
    assert counts(cli("index docs docs/it --out index --json")) == {"added": 3, "embedded": 4}
    first = SearchIndex(INDEX)
    before = (INDEX / index_files.MANIFEST_FILE).stat().st_mtime_ns
    assert counts(cli("index docs --out index --json")) == {"unchanged": 3}
    assert counts(cli("index docs/leave.md --out index --json")) == {"unchanged": 1}
    assert (INDEX / index_files.MANIFEST_FILE).stat().st_mtime_ns == before
    Path("docs/it/network.html").write_text(FILES["it/network.html"] + "<!-- no reader sees this -->")
    assert cli("index docs --out index --json").at("version") == first.version
    Path("docs/leave.md").write_text(FILES["leave.md"].replace("25", "30"))
    Path("docs/it/errors.txt").unlink()
    assert counts(cli("index docs --out index --json")) == {"changed": 1, "unchanged": 1, "removed": 1, "embedded": 1}
    second = SearchIndex(INDEX)
    assert "25" in ask(first, "days off")[0].text
    assert "30" in ask(second, "days off")[0].text
    assert not any(b"ZX4471" in file.read_bytes() for file in INDEX.iterdir())
    assert counts(cli("index docs --out index --group hr --json")) == {"changed": 2}
    assert len({first.version, second.version, version_of(INDEX)}) == 3


def test_the_version_is_that_of_the_content(cli, monkeypatch):
    cli("index docs --out index")
    monkeypatch.setattr(index_files, "_CHUNKS_PER_PART", 1)
    cli("index docs --out deeper/other")
    assert version_of(shutil.copytree("deeper/other", Path("copy"))) == version_of(INDEX)
    assert ask(SearchIndex(Path("copy")), "password") == ask(SearchIndex(INDEX), "password")


def test_a_moved_index_or_folder_leaves_no_old_copies(cli):
    cli("index docs --out deeper/index")
    Path("deeper/index").rename(INDEX)
    outcome = cli("index docs --out index --group hr --json")
    assert outcome.at("documents") == 3
    assert outcome.at("embedded") == 0
    assert ask(SearchIndex(INDEX), "toner") == []
    Path("docs").rename("papers")
    assert "files_gone" in cli("index papers --out index --group hr --json").warnings
    assert "--remove" in cli("index docs --out index").err
    assert counts(cli("index docs --out index --remove --json")) == {"removed": 3}


def test_a_document_that_became_unreadable_is_dropped(cli):
    cli("index docs --out index")
    Path("docs/leave.md").write_bytes(b"\xff\xd8\xff\xe0")
    assert counts(cli("index docs --out index --json")) == {"unchanged": 2, "removed": 1}


@pytest.mark.parametrize(("call", "kept"), [(7, 1), (9, 1), (10, 2)])
@pytest.mark.slow
def test_after_kill_9_the_index_opens_and_keeps_its_work(cli, call, kept):
    assert subprocess.run([sys.executable, "-c", KILLED, str(call)], timeout=120).returncode == -9
    assert len(ask(SearchIndex(INDEX), "toner")) == kept
    outcome = cli("index docs --out index --json")
    assert counts(outcome) == {"unchanged": kept, "added": 3 - kept, "embedded": 4 - kept}
    assert outcome.at("version") == cli("index docs --out fresh --json").at("version")
    assert len(list(INDEX.iterdir())) == 3


@pytest.mark.slow
def test_a_second_run_waits_for_the_first(cli):
    cli("index docs --out index")
    command = [sys.executable, "-m", "trilemma", "index", "docs/leave.md", "--out", "index", "--remove"]
    with index_files.open_index_writer(INDEX, print) as first:
        second = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert "Waiting" in second.stderr.readline()
        first.remove(next(key for key in first.documents if "errors" in key.file))
        first.save()
    second.communicate(timeout=60)
    assert [passage.title for passage in ask(SearchIndex(INDEX), "toner")] == ["Network"]


def test_a_reader_follows_a_run_that_replaces_a_part(cli, monkeypatch):
    cli("index docs --out index")
    stale = [index_files.read_index_manifest(INDEX)]
    cli("index docs/it --out index --remove")
    read = index_files.read_index_manifest
    monkeypatch.setattr(index_files, "read_index_manifest", lambda folder: stale.pop() if stale else read(folder))
    index = SearchIndex(INDEX)
    assert len(index) == 2
    assert index.version == version_of(INDEX)


def test_the_stored_sample_opens():
    index = SearchIndex(SAMPLE)
    legal = Principal("acme", frozenset({"legal"}), {"year": ("2026",)})
    assert ask(index, "How much vacation?")[0].label == "Leave > Holidays (docs/leave.md)"
    assert [passage.label for passage in ask(index, "notice", legal)] == ["Contract (https://example.com/contract)"]
    assert index.search("toner", index.embedder.probe, ANYONE, 1, dense_share=0)[0].source == "docs/errors.txt"
    assert all(passage.title != "Contract" for passage in ask(index, "notice"))


def test_any_question_from_many_threads(monkeypatch):
    index = SearchIndex(SAMPLE)
    questions = ["", "the", "\ud800\0", "toner " * 10_000, "days off"] * 4
    answers = [ask(index, question) for question in questions]
    monkeypatch.setattr(search, "_MIN_CHUNKS_FOR_THREAD", 0)
    with ThreadPoolExecutor(4) as pool:
        assert all(answers)
        assert list(pool.map(lambda question: ask(index, question), questions)) == answers


def test_reranking_stops_when_it_is_late():
    texts = ["Berlin has many museums.", "Berlin has 3.7 million people.", "Cats purr.", "3.7 million live in Berlin."]
    passages = [
        RetrievedPassage(str(number), "a.txt", "", text, 0.9 - number / 100) for number, text in enumerate(texts)
    ]

    def order(allowed):
        late = iter([False] * allowed + [True])
        new, scored = rerank(
            load_classifier(DEFAULT_RERANKER), "How many people live in Berlin?", passages, lambda: next(late)
        )
        assert [passage.score for passage in new] == sorted((passage.score for passage in new), reverse=True)
        return "".join(passage.id for passage in new), scored

    assert order(0) == ("0123", 0)
    assert order(2) == ("1023", 2)
    assert order(9) in (("1302", 4), ("3102", 4))


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"format_version": 2}, "upgrade"),
        ({"parts": ["../secret"]}, "damaged"),
        ({"parts": [f"part-{'0' * 32}.msgpack"]}, "is missing; copy the whole index again"),
        ({"probe": [0.05] * 384}, "is not the model that made"),
        ({"embedder": "/no/such/model"}, "hf download"),
        (None, "is damaged; copy the whole index again"),
    ],
)
def test_an_index_that_cannot_be_used_says_why(change, fix):
    manifest = shutil.copytree(SAMPLE, INDEX) / index_files.MANIFEST_FILE
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | (change or {})))
    if change is None:
        part = next(INDEX.glob("part-*"))
        part.write_bytes(part.read_bytes().replace(b"acme", b"bolt"))
    with pytest.raises(InputError, match=fix):
        SearchIndex(INDEX)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("--out index", "give either"),
        ("--out index --search tea", "trilemma index PATH --out index"),
        ("docs --out docs", "an empty folder"),
        ("docs --out docs/leave.md", "cannot write"),
        ("docs --out index --tenant=", "--tenant: it must be a name"),
        ("docs --out index --tenant a --tenant b", "once for each tenant"),
        ("docs --out index --metadata year", "KEY=VALUE"),
        ("docs --out index --remove --group hr", "does not go with --remove"),
        ("docs --out index --embedder some/model", "hf:some/model"),
    ],
)
def test_bad_flags(cli, line, fix):
    outcome = cli(f"index {line}")
    assert outcome.code == 2
    assert fix in outcome.err


@pytest.mark.slow
def test_a_missing_extra_names_the_command():
    code = "import sys; sys.modules['Stemmer'] = None; from trilemma.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "index", "docs", "--out", "index"], capture_output=True)
    assert done.returncode == 2
    assert b"pip install '.[pipeline]'" in done.stderr
