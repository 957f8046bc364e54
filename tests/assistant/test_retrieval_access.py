"""Who gets which document. A stand-in embedder keeps hundreds of indexes quick."""

import json
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.gateways import pool, section
from tests.servers import DONE, delta
from trilemma.assistant import models
from trilemma.assistant.indexing import remove_from_index, update_index
from trilemma.assistant.request import Principal
from trilemma.assistant.search import SearchIndex
from trilemma.assistant.settings import IndexSettings
from trilemma.errors import InputError

TENANTS = ["acme", "Acme", "bolt"]
GROUPS = ["hr", "legal", "acme"]
quick = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])


class Words:
    name = "words"
    stored_probe = [1.0] * 16
    model = SimpleNamespace(max_tokens=20, count_tokens=lambda text: len(text.split()))

    def embed(self, text, passage=False):
        return np.bincount([zlib.crc32(word.encode()) % 16 for word in text.split()], minlength=16).astype(np.float32)

    def matches_probe(self, probe):
        return True


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(models, "load_embedder", lambda name: Words())
    monkeypatch.setattr("os.fsync", lambda file: None)


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return file


def indexed(folder, rows):
    file = write(folder / "rows.jsonl", rows)
    return update_index(IndexSettings(paths=(file,), out=folder / "index"), print), SearchIndex(folder / "index")


def found(index, reader, question="pay", count=1000):
    return index.search(question, Words().embed(question), reader, count)


def seen(tenant="", *groups):
    return {passage.text for passage in found(SearchIndex(Path("index")), Principal(tenant, frozenset(groups), {}))}


def may_see(reader, row):
    return (
        row.get("tenant", reader.tenant) == reader.tenant
        and ("groups" not in row or not reader.groups.isdisjoint(row["groups"]))
        and all(row.get("metadata", {}).get(key) in values for key, values in reader.metadata_filter.items())
    )


texts = st.lists(st.sampled_from(["pay", "leave", "merger", "plan", "tax"]), min_size=1, max_size=30).map(" ".join)
keys = st.sampled_from(["year", "kind"])
values = st.sampled_from(["1", "2"])
limits = {"tenant": st.sampled_from(TENANTS), "groups": st.lists(st.sampled_from(GROUPS), min_size=1, max_size=2)}
rows = st.lists(
    st.fixed_dictionaries({"text": texts}, optional=limits | {"metadata": st.dictionaries(keys, values)}), max_size=12
).map(lambda documents: [row | {"id": str(number), "title": f"t{number}"} for number, row in enumerate(documents)])
readers = st.builds(
    Principal,
    st.sampled_from(["", "other", *TENANTS]),
    st.frozensets(st.sampled_from(["", *GROUPS])),
    st.dictionaries(keys, st.lists(values, max_size=2).map(tuple), max_size=1),
)


@pytest.mark.slow
@quick
@given(st.lists(rows.filter(bool), min_size=1, max_size=3), st.lists(readers, min_size=5, max_size=10))
def test_after_any_changes_a_reader_gets_just_their_documents(history, people):
    with tempfile.TemporaryDirectory() as folder:
        snapshots = [indexed(Path(folder), documents)[1] for documents in history]
    for documents, index in zip(history, snapshots, strict=True):
        for reader in people:
            assert {hit.row for hit in found(index, reader)} == {row["id"] for row in documents if may_see(reader, row)}


@quick
@given(rows, readers, texts, st.integers(1, 5))
def test_hidden_documents_change_no_score_order_or_id(documents, reader, question, count):
    with tempfile.TemporaryDirectory() as folder:
        whole = indexed(Path(folder, "a"), documents)[1]
        alone = indexed(Path(folder, "b"), [row for row in documents if may_see(reader, row)])[1]
    assert found(whole, reader, question, count) == found(alone, reader, question, count)


@quick
@given(st.lists(st.tuples(st.sampled_from(["", "a", "b"]), st.sampled_from([(), ("hr",)]), st.booleans()), max_size=6))
def test_no_series_of_runs_lifts_a_limit_by_leaving_out_its_flag(runs):
    with tempfile.TemporaryDirectory() as name:
        file = write(Path(name, "plan.txt"), ["pay"])
        out = Path(name, "index")
        held = {}
        for tenant, groups, removes in runs:
            try:
                if removes:
                    remove_from_index(IndexSettings(paths=(file,), out=out, tenant=(tenant,)), print)
                    held = {holder: limit for holder, limit in held.items() if tenant not in ("", holder)}
                else:
                    update_index(IndexSettings(paths=(file,), out=out, tenant=(tenant,), group=groups), print)
                    assert tenant or set(held) <= {""}
                    assert groups or not (held.get(tenant) or held.get(""))
                    held = {holder: limit for holder, limit in held.items() if holder} | {tenant: groups}
            except InputError:
                continue
            index = SearchIndex(out)
            for who in ("", "a", "b"):
                for reader_groups in ((), ("hr",)):
                    allowed = any(owner in ("", who) and limit in ((), reader_groups) for owner, limit in held.items())
                    assert bool(found(index, Principal(who, frozenset(reader_groups), {}))) == allowed


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@quick
@given(st.lists(st.tuples(st.sampled_from(["tenant", "groups", "Tenant ", "tennant", "group", "acl"]), anything)))
def test_no_value_or_spelling_of_a_permission_makes_a_row_public(fields):
    with tempfile.TemporaryDirectory() as folder:
        index = indexed(Path(folder), [{"text": "pay", key: value} for key, value in fields])[1]
    assert not found(index, Principal("", frozenset(), {}))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('"tennant": "acme"', "did you mean tenant?"),
        ('"owner": "acme"', "--ignore-field owner"),
        ('"tenant": null', "tenant is empty"),
        ('"groups": []', "groups is empty"),
        ('"groups": [""]', "must be a name"),
        ('"tenant": "acme", "tenant": "bolt"', "twice"),
        ('"tenant": "acme", "Tenant": "bolt"', "twice"),
        ('"metadata": {"tenant_id": "acme"}', "limits nobody"),
        ('"tenant": "acme', "not valid JSON"),
    ],
)
def test_a_row_that_goes_bad_is_named_and_loses_its_old_version(cli, row, cause):
    write(Path("rows.jsonl"), [{"text": "leave"}, {"id": 1, "text": "pay"}])
    cli("index rows.jsonl --out index")
    write(Path("rows.jsonl"), [{"text": "leave"}, f'{{"id": 1, "text": "pay", {row}}}'])
    outcome = cli("index rows.jsonl --out index")
    assert outcome.code == 0
    assert "skipped rows.jsonl, line 2: " in outcome.err
    assert cause in outcome.err
    assert seen() == seen("acme", "hr") == {"leave"}


def test_rows_that_differ_under_one_id_are_all_skipped(cli):
    write(Path("rows.jsonl"), [{"id": 1, "text": "pay"}, {"id": 1, "text": "pay", "groups": ["hr"]}])
    outcome = cli("index rows.jsonl --out index --json")
    assert outcome.code == 2
    assert [skipped["line"] for skipped in outcome.at("skipped")] == [1, 2]
    assert seen() == set()


def test_a_row_narrows_the_flags_and_never_widens_them(cli):
    both = {"text": "both", "groups": ["hr", "sales"], "author": "me"}
    others = [{"text": "bolt", "tenant": "bolt"}, {"text": "sales", "groups": "sales"}]
    write(Path("rows.jsonl"), [both, *others, {"text": "empty", "tenant": None, "groups": []}])
    outcome = cli("index rows.jsonl --out index --tenant acme --group hr --group legal --ignore-field author --json")
    assert [skipped["line"] for skipped in outcome.at("skipped")] == [2, 3]
    assert seen("acme", "hr") == {"both", "empty"}
    assert seen("acme", "legal") == {"empty"}
    assert seen("acme", "sales") == seen("bolt", "hr") == set()


def test_one_file_for_two_tenants(cli):
    write(Path("docs/plan.txt"), ["pay"])
    cli("index docs --out index")
    assert "narrowed" in cli("index docs --out index --tenant acme --json").warnings
    assert cli("index docs --out index --tenant bolt --json").at("embedded") == 0
    assert seen("acme") == {"pay"}
    assert seen("bolt") == {"pay"}
    assert seen("other") == set()
    Path("link").symlink_to("docs")
    for path in ("docs", ".", "docs/plan.txt", "link"):
        refused = cli(f"index {path} --out index")
        assert refused.code == 2
        assert "--widen" in refused.err
    cli("index docs --out index --tenant acme --remove")
    assert seen("acme") == set()
    assert seen("bolt") == {"pay"}
    assert cli("index docs --out index --widen --json").at("documents") == 1
    assert seen("other") == {"pay"}


def test_a_permission_is_withdrawn_before_anything_is_embedded(cli, monkeypatch):
    write(Path("rows.jsonl"), [{"id": 1, "text": "pay"}, {"id": 2, "text": "tax"}])
    cli("index rows.jsonl --out index")
    limited = [{"id": 1, "text": "pay", "groups": ["hr"]}, {"id": 2, "text": "new tax", "groups": ["hr"]}]
    write(Path("rows.jsonl"), [{"text": "leave"}, *limited])

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Words, "embed", interrupt)
        assert cli("index rows.jsonl --out index").code == 130
    assert seen() == set()
    assert seen("", "hr") == {"pay"}


def test_a_link_out_of_the_folder_is_not_followed(cli):
    write(Path("bolt/secret.txt"), ["merger"])
    write(Path("acme/plan.txt"), ["pay"])
    Path("acme/file.txt").symlink_to("../bolt/secret.txt")
    Path("acme/folder").symlink_to("../bolt")
    Path("acme/loop.txt").symlink_to("loop.txt")
    assert len(cli("index acme --out index --tenant acme --json").at("skipped")) == 3
    assert seen("acme") == {"pay"}


def test_a_request_that_names_no_groups_reads_only_its_tenants_default_groups(serve, gateway, cli):
    write(Path("pay.jsonl"), [{"text": "An engineer earns 91,337.", "groups": ["hr"]}, {"text": "An engineer builds."}])
    assert cli("index pay.jsonl --out index").code == 0
    server = serve(lambda call: call.stream([delta(content=call.prompt), delta("stop"), DONE]))
    instance = gateway(
        pool("p", server),
        section("tenants.portal", groups=["hr"]),
        section("tenants.payroll", groups=["hr", "board"], default_groups=["hr"]),
        section("assistants.help", model="m"),
        section("assistants.help.cache"),
        section("assistants.help.plugins.docs", index="index", rerank=False, deadline="60s"),
    )

    def reads_pay(tenant, **options):
        question = [{"role": "user", "content": "What does an engineer earn?"}]
        answer = instance.chat(tenant, model="help", messages=question, trilemma=options)
        assert answer.status == 200
        return "91,337" in answer.text

    assert reads_pay("portal", groups=["hr"])  # which also fills the cache
    assert not any([reads_pay("portal"), reads_pay("portal", groups=None), reads_pay("portal", groups=[])])
    assert reads_pay("payroll")
    assert not any([reads_pay("payroll", groups=[]), reads_pay("payroll", groups=["board"])])
