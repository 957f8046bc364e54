"""Installs the package as users do, away from the checkout. It needs a package index."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


COMMANDS_THAT_NEED_EXTRAS = {
    "bench http://127.0.0.1:9 --api bedrock --dry-run": "bedrock",
    "serve --upstream http://127.0.0.1:9 --check": "gateway",
    "index . --out index": "pipeline",
    "calibrate pairs.csv --out c.json": "pipeline",
    "router results.csv --out r.json": "pipeline",
}


def run_installed(command):
    return subprocess.run(["env/bin/trilemma", *command.split()], capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_is_light_and_runs_the_demo(source, tmp_path):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], check=True, capture_output=True)
        [package] = tmp_path.glob("dist/*.whl")
    else:
        package = f"git+{ROOT.as_uri()}"
    venv.create("env", with_pip=True)
    subprocess.run(["env/bin/pip", "install", "--quiet", package], check=True)

    assert sum(path.lstat().st_size for path in Path("env").rglob("*")) < 400e6
    for data_file in ("shared.lua", "gateway.toml"):
        assert list(Path("env").rglob(data_file))
    for command, extra in COMMANDS_THAT_NEED_EXTRAS.items():
        assert f"pip install '.[{extra}]'" in run_installed(command).stderr

    summary = json.loads(run_installed("demo --json").stdout)
    assert summary["source"] == "simulated"
    assert summary["requests"]["failed"] == 0
    assert summary["verdict"] == ("undecided" if summary["generator"]["saturated"] else "pass")
    assert "<h2>Latency</h2>" in Path(summary["run"], "report.html").read_text()
    assert summary["sweep"]["saturation_rps"] > 10
    assert summary["size"]["replicas"]["needed"] > summary["size"]["replicas"]["throughput"] > 1
