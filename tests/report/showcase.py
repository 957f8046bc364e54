"""One stored result of each kind, with hostile text wherever a user or a server can put some."""

from html.parser import HTMLParser
from pathlib import Path

import msgspec

from tests import virtual
from tests.made_up import noisy, stored
from tests.made_up_traces import assistant, write
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import Charge, Costs, DisclosedFact, SegmentEntry, Window
from trilemma.records.reading import AnswerScore
from trilemma.records.record import Failure, QualityCheck
from trilemma.twin.fitted import FittedTwin, write_twin

SAMPLES = Path(__file__).parent.parent / "samples"
HOSTILE = (
    '=1+1</title></svg><script>alert(1)</script><img src="http://127.0.0.1:9/x" onerror=alert(1)>]]>|[a](b)\x1b\u202e'
)
TARGETS = ["ttft.p95<90ms", "cost.month<2000usd", "quality>50%", "errors<9%", "autoscale.lag<30s", "failover.lost<=0"]
COMMANDS = {
    "run": "report runs/1",
    "sweep": f"report {SAMPLES}/sweep-v1",
    "comparison": "compare runs/1 runs/3",
    "history": "history runs",
    "prediction": "predict twin.json --rate 150 --duration 20s --output-tokens 11 --target ttft.p95<25ms",
    "plan": "size twin.json --rate 300 --duration 10s --output-tokens 11 --target ttft.p95<40ms --price-replica-hour 2",
    "deployment": "predict twin.json --config plan.toml",
    "sized deployment": "size twin.json --config plan.toml",
    "frontier": "frontier twin.json --config plan.toml --vary min-replicas=1,4 --vary spill=on,off --workers 1",
    "explanation": "explain spans.jsonl --what-if guard=0.5x --target e2e.p95<99ms --target guard.p50<1s",
    "quota": "size --rate 10 --price-input 1 --price-output 2 --target cost.month<9usd",
    "import": f"report {SAMPLES}/peers/aiperf --target ttft.p50<1s",
}
PLAN = """
targets = ["ttft.p95<200ms", "burst.degraded<10s"]
traffic = { rate = 30, output_tokens = 11, duration = "80s", burst = "8x for 10s" }
failures.outages = ["1 replica at 60s"]
ladder.steps = ["cap-output 5", "shed"]
techniques.what_if = ["quantization"]
pools.gpu.price_replica_hour = 2
pools.gpu.autoscale = "reactive"
pools.gpu.startup = "9s"
pools.spill = { kind = "serverless", cold_start = "2s", price_input = 1, price_output = 2 }
"""


class ParsedHtml(HTMLParser):
    """The tags and the text of a page."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def tiles(self):
        """The style classes of each headline tile, by its title."""
        articles = [attributes for tag, attributes in self.tags if tag == "article"]
        return {article["title"]: article["class"].split()[1:] for article in articles}


def _score(index):
    if index % 10 == 0:
        return AnswerScore(index, index % 100, 0.0, QualityCheck.EXACT)
    return AnswerScore(index, index % 100, 1.0, None)


def hostile_run(folder, seed=0, slower=1.0):
    """Writes a run that has hostile text in every field that takes text, and returns its folder."""
    records = noisy(400, seed, slower, tenant=HOSTILE)
    for record in records:
        record.segment = "b" if record.index % 2 else "a"
        if record.index % 100 == 7:
            record.error = Failure.SERVER_ERROR
            record.error_message = HOSTILE
    prices = msgspec.to_builtins(Prices.flat(3, 15))
    settings = {"model": HOSTILE}
    return stored(
        folder,
        records,
        *TARGETS,
        window=Window(duration_s=40),
        started_unix=1.7e9 + seed,
        label=HOSTILE,
        settings=settings | {"rate": 10, "url": HOSTILE},
        segments=[
            SegmentEntry(name="a", prices=prices, raw_settings=settings | {"golden_cases": 50}),
            SegmentEntry(name="b", prices=prices, raw_settings=settings),
        ],
        executor={"server": DisclosedFact(HOSTILE, "server")},
        costs=Costs(pay_for="replicas", replica_hour=2.5, replica_rate=12, charges=[Charge(HOSTILE, 100, "month")]),
        declared=["autoscale.lag=25s from <b>a drill</b>"],
        margin=0.1,
        scores=[_score(index) for index in range(0, 400, 2)],
    )


def make_sources():
    """Writes the files that COMMANDS read into the current folder."""
    for number, slower in enumerate((1, 1, 1.4), 1):
        hostile_run(f"runs/{number}", number, slower)
    write(assistant(HOSTILE), "spans.jsonl")
    Path("plan.toml").write_text(PLAN)
    write_twin(Path("twin.json"), FittedTwin(engine=virtual.slots(8)))
