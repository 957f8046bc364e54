"""Installs the package as users do, away from the checkout. It needs a package index."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_is_light_and_runs_the_demo(source, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], check=True, capture_output=True)
        [package] = tmp_path.glob("dist/*.whl")
    venv.create("env", with_pip=True)
    subprocess.run(["env/bin/pip", "install", "--quiet", package], check=True)
    assert sum(path.lstat().st_size for path in Path("env").rglob("*")) < 350e6
    without_extra = ["env/bin/trilemma", "bench", "http://127.0.0.1:9", "--api", "bedrock", "--dry-run"]
    assert "pip install '.[bedrock]'" in subprocess.run(without_extra, capture_output=True, text=True).stderr
    without_extra = ["env/bin/trilemma", "serve", "--upstream", "http://127.0.0.1:9", "--check"]
    assert "pip install '.[gateway]'" in subprocess.run(without_extra, capture_output=True, text=True).stderr
    for command in ("index . --out index", "calibrate pairs.csv --out c.json", "router results.csv --out r.json"):
        refused = subprocess.run(["env/bin/trilemma", *command.split()], capture_output=True, text=True)
        assert "pip install '.[pipeline]'" in refused.stderr
    assert all(list(Path("env").rglob(name)) for name in ("shared.lua", "gateway.toml"))
    demo = subprocess.run(["env/bin/trilemma", "demo", "--json"], capture_output=True, text=True, timeout=240)
    summary = json.loads(demo.stdout)
    assert (summary["source"], summary["requests"]["failed"]) == ("simulated", 0)
    assert summary["verdict"] == ("undecided" if summary["generator"]["saturated"] else "pass")
    assert "<h2>Latency</h2>" in Path(summary["run"], "report.html").read_text()
    assert summary["sweep"]["saturation_rps"] > 10
    assert summary["size"]["replicas"]["needed"] > summary["size"]["replicas"]["throughput"] > 1
