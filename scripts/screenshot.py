"""Renews the README's picture: a run against the simulator, and the top of its report in Chromium.

usage: python -m scripts.screenshot
"""

import tempfile
from pathlib import Path

import trilemma
from tests.browser import chromium
from trilemma.twin.server import serve_simulated
from trilemma.twin.settings import Twin

WIDTH = 1240
PICTURE = Path(__file__).parent.parent / "docs/report.png"
SETTINGS = {
    "rate": 17,
    "duration": "90s",
    "warmup": "3s",
    "input_tokens": "200..1200",
    "output_tokens": "20..100",
    "price_replica_hour": 2.5,
    "hosting_cost": "upkeep=2000usd/month",
    "margin": "10%",
    "declared": "autoscale.lag=25s from a drill",
    "targets": [
        *("ttft.p95<150ms", "tpot.p95<25ms", "cost.month<4000usd", "cost.mean<0.0002usd"),
        *("throughput.requests>15/s", "errors<1%", "autoscale.lag<30s"),
    ],
}


def main() -> None:
    """Runs the benchmark, and saves the report down to the end of its first chart."""
    with tempfile.TemporaryDirectory() as folder:
        with serve_simulated(Twin(max_sequences=16)) as url:
            result = trilemma.bench(url, out=Path(folder, "run"), **SETTINGS)
        report = Path(folder, "report.html")
        result.write_html(report)
        with chromium() as browser:
            page = browser.new_page(viewport={"width": WIDTH, "height": 900})
            page.goto(report.as_uri())
            chart = page.locator(".figures figure").first.bounding_box()
            height = chart["y"] + chart["height"] + 16
            page.screenshot(path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


if __name__ == "__main__":
    main()
