import contextlib
import io
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import trilemma
from tests.made_up import noisy, stored
from tests.report.showcase import HOSTILE, SAMPLES, ParsedHtml, hostile_run
from trilemma.cli.main import main
from trilemma.records.storage import write_checksums


@pytest.fixture(scope="module")
def original_pack(tmp_path_factory):
    """A pack whose sources are gone, and its digest."""
    folder = tmp_path_factory.mktemp("evidence")
    line = f"report run --evidence pack --include {SAMPLES}/sweep-v1 --degradation-plan plan.md --price-replica-hour 9"
    with contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()) as stderr:
        Path(hostile_run("run"), "texts.jsonl").write_text("a secret prompt")
        Path("plan.md").write_text(f"Shed the free tier.\n{HOSTILE}")
        main(line.split())
        shutil.rmtree("run")
    return folder / "pack", stderr.getvalue().split("separately: ")[1].split()[0]


@pytest.fixture
def pack(original_pack):
    """Copies the pack to `pack`, and returns its digest."""
    folder, digest = original_pack
    shutil.copytree(folder, "pack")
    return digest


@pytest.mark.slow
def test_a_pack_stands_alone_and_claims_nothing(pack, cli):
    Path("pack").rename("moved")
    result = cli(f"verify moved --digest {pack} --json")
    page = ParsedHtml(Path("moved/index.html").read_text())
    assert (result.code, len(result.at("verdicts")), "Cybersecurity is not covered." in result.at("missing")) == (
        0,
        2,
        True,
    )
    assert all(
        words in page.text
        for words in ("Article 15", "clause 9.1", "not show or claim compliance", "Shed the free", "Saturation")
    )
    assert all(Path("moved", attributes["href"]).is_file() for tag, attributes in page.tags if tag == "a")
    assert json.loads(Path("moved/summary-1.json").read_text())["cost_usd"]["month"] == pytest.approx(9 * 730 + 100)
    assert not list(Path("moved").rglob("texts.jsonl"))
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd="moved", check=True)


@pytest.mark.parametrize("new_sums", [False, True])
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("summary-1.json", '"verdict": "fail"', '"verdict": "pass"'),
        ("index.html", "Fail", "Pass"),
        ("report-2.html", "Saturation", "Limit"),
        ("records/1/requests.jsonl", '"server_error"', "null"),
        ("evidence.json", '"replica_hour": 9.0', '"replica_hour": 1.0'),
        ("degradation-plan.md", "free", "paid"),
    ],
)
def test_a_changed_pack_does_not_verify(pack, cli, file, old, new, new_sums):
    path = Path("pack", file)
    path.write_text(path.read_text().replace(old, new))
    if new_sums:
        write_checksums(Path("pack"))
    result = cli("verify pack --json")
    assert (result.code, result.at("verified"), bool(result.at("problems"))) == (1, False, True)


def test_a_pack_lists_what_it_lacks_and_is_never_overwritten(cli):
    cli(f"report {stored('run', noisy())} --evidence")
    missing = " ".join(cli("verify evidence --json").at("missing"))
    assert all(
        words in missing for words in ("No peak load", "no degradation plan", "No target", "--golden", "Not disclosed")
    )
    assert (cli("report run --evidence").code, cli("verify run").code, cli("verify evidence --digest 00").code) == (
        2,
        2,
        1,
    )
    Path("evidence/extra.html").touch()
    assert cli("verify evidence --json").at("problems") == ["extra.html was added"]


def test_a_pack_that_claims_another_version_is_not_trusted_for_it(pack, cli):
    for name, old, new in (("evidence.json", trilemma.__version__, "0.0.1"), ("index.html", "Fail", "Pass")):
        Path("pack", name).write_text(Path("pack", name).read_text().replace(old, new))
    Path("pack/summary-1.json").write_text("{}")
    write_checksums(Path("pack"))
    result = cli("verify pack")
    assert (result.code, result.out.startswith("PARTLY"), "Missed." in result.out) == (3, True, True)


def test_another_tools_prompts_stay_out_of_a_pack(cli):
    report = json.loads((SAMPLES / "peers/guidellm.json").read_text())
    report["benchmarks"][0]["requests"]["successful"][0] |= {"request_args": "a secret", "output": "a secret"}
    Path("guidellm.json").write_text(json.dumps(report))
    cli(f"report {SAMPLES}/peers/inference-perf --evidence pack --include guidellm.json")
    assert not any(b"a secret" in file.read_bytes() for file in Path("pack").rglob("*.*"))
    assert (cli("verify pack").code, cli("report guidellm.json --evidence new --html new/index.html").code) == (0, 2)


def test_a_pack_whose_pages_were_laid_out_by_earlier_rules_is_partly_verified(pack, cli):
    fields = json.loads(Path("pack/evidence.json").read_text())
    del fields["page_rules"]
    Path("pack/evidence.json").write_text(json.dumps(fields))
    Path("pack/report-1.html").write_text("<p>Missed, in an earlier layout</p>")
    write_checksums(Path("pack"))
    result = cli("verify pack --json")
    assert (result.code, result.at("problems"), result.at("verified")) == (3, [], False)

    summary = Path("pack/summary-1.json")
    summary.write_text(summary.read_text().replace('"ok": 396', '"ok": 400'))
    write_checksums(Path("pack"))
    assert cli("verify pack").code == 1


@pytest.mark.parametrize(("name", "is_shown"), [("plan.md", True), ("plan.docx", False)])
def test_a_plan_in_windows_1252_is_shown_and_a_word_file_is_only_linked(cli, name, is_shown):
    Path(name).write_bytes("Shed the café tier.".encode("cp1252"))
    cli(f"report {stored('run', noisy(30))} --evidence pack --degradation-plan {name}")
    assert ("Shed the café tier." in Path("pack/index.html").read_text()) == is_shown
