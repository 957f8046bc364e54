"""Cache hits that only a server's counters show, in the cost and in verdicts. And a KV cache that runs out."""

from pathlib import Path

import numpy as np
import pytest

from tests.engine_pages import Vllm
from tests.made_up import record, summary_of
from tests.settings import from_keywords
from trilemma.loadgen.endpoint import Endpoint
from trilemma.loadgen.engine_info import fetch_server_info
from trilemma.loadgen.settings import RunSettings
from trilemma.pricing.price_lists import Prices
from trilemma.records.manifest import EngineInfo, SegmentEntry, Window
from trilemma.records.reading import Timeline
from trilemma.records.record import Phase

PRICES = Prices.flat(1.0, 0.0, cached=0.1)
UNCACHED_USD = 1000 / 1e6
CACHED_USD = (200 + 800 * 0.1) / 1e6
PRICE_FLAGS = "--price-input 1 --price-output 0 --price-cached 0.1"
VLLM = EngineInfo(name="vLLM", prefix_caching=True)


def requests(count=300, warmup=0, shared=800, **fields):
    lengths = {"input_tokens": 1000, "asked_input_tokens": 1000, "shared_tokens": shared}
    phases = [Phase.WARMUP] * warmup + [Phase.MEASURE] * count
    return [record(index, 50, phase=phase, **lengths | fields) for index, phase in enumerate(phases)]


def counters(events):
    """Read every second, over events of a time, the tokens that were looked up, and the hits."""
    times, queries, hits = np.array(events).T
    moments = np.arange(-0.01, times.max() + 2)
    return Timeline(
        {
            "server_cache_queries_total": [(at, 7e6 + queries[times <= at].sum()) for at in moments],
            "server_cache_hits_total": [(at, 1e6 + hits[times <= at].sum()) for at in moments],
        }
    )


def events_of(records, hits=800):
    return [(one.start_s + 0.02, 1000, hit) for one, hit in zip(records, np.resize(hits, len(records)), strict=True)]


def judged(records, events, *targets, engine=VLLM, **fields):
    timeline = counters(events) if events else None
    return summary_of(records, *targets, prices=PRICES, timeline=timeline, engine=engine, **fields)


def codes(summary):
    return {warning.code for warning in summary.warnings}


def test_the_counters_hits_are_priced_and_judged():
    records = requests()
    summary = judged(records, events_of(records), "cache.hits>70%", "cost.mean<$0.0003", "cost.total<$0.09")
    assert summary.cost_usd.per_request == pytest.approx(CACHED_USD)
    assert [target.verdict for target in summary.targets] == ["pass"] * 3
    assert summary.targets[0].measured == pytest.approx(0.8)
    assert all("server's counters" in text for text in (summary.targets[0].note, summary.cost_usd.prices))
    assert (summary.tokens.cached, codes(summary)) == (None, set())


def test_the_warm_ups_misses_are_left_out():
    records = requests(warmup=95)
    summary = judged(records, events_of(records, [0] * 95 + [800] * 300), "cache.hits>70%", window=Window(9.5, 30))
    assert summary.targets[0].measured == pytest.approx(0.8)


@pytest.mark.parametrize("others_hits", [200, 600])
def test_other_clients_traffic_leaves_the_share_open(others_hits):
    records = requests()
    events = events_of(records, 400) + events_of(records, others_hits)
    summary = judged(records, events, "cache.hits>30%", "cost.mean<$0.0007")
    assert [target.verdict for target in summary.targets] == ["undecided"] * 2
    assert "cached_share_unknown" in codes(summary)


def test_other_clients_hits_are_not_taken_for_ours():
    records = requests(shared=0)
    summary = judged(records, events_of(records, 0) + events_of(records, 950))
    assert summary.cost_usd.per_request == pytest.approx(UNCACHED_USD, rel=0.02)
    assert "unexpected_cache_hits" not in codes(summary)


def test_counters_of_one_replica_in_three_decide_nothing():
    records = requests()
    target = judged(records, events_of(records[::3]), "cache.hits>70%").targets[0]
    assert (target.verdict, target.low) == ("undecided", pytest.approx(0.8 / 3))


def test_the_interval_holds_the_runs_true_share_and_cost():
    rng = np.random.default_rng(0)
    records = requests(200, warmup=35)
    held = 0
    for _ in range(40):
        hits = np.where(rng.random(len(records)) < rng.random(), 800, 0)
        others = [(rng.uniform(0, 23), 1000, rng.choice([0, 1000])) for _ in range(rng.choice([0, 10, 100]))]
        events = events_of(records, hits) + others
        share, cost = judged(records, events, "cache.hits>50%", "cost.mean<$1", window=Window(3.5, 20)).targets
        truth = hits[35:].mean() / 1000
        if share.low <= truth <= share.high and cost.low <= UNCACHED_USD * (1 - 0.9 * truth) <= cost.high:
            held += 1
    assert held >= 38


def test_an_unknown_share_that_matters_decides_only_the_limits_outside_its_range():
    summary = judged(requests(), None, "cost.mean<$0.0002", "cost.mean<$0.0005", "cost.mean<$0.002", "cache.hits>1%")
    assert [target.verdict for target in summary.targets] == ["fail", "undecided", "pass", "undecided"]
    assert "unknown" in summary.cost_usd.prices
    assert "cached_share_unknown" in codes(summary)


def test_no_hits_are_possible_without_a_shared_prefix_or_without_a_cache():
    unshared = judged(requests(shared=0), None, "cost.mean<$0.00099")
    assert (unshared.verdict, codes(unshared)) == ("fail", set())
    off = judged(requests(), None, "cost.mean<$0.0005", "cache.hits>10%", engine=EngineInfo(prefix_caching=False))
    assert [target.verdict for target in off.targets] == ["fail", "fail"]


def test_the_counters_do_not_say_which_requests_hit():
    records = requests()
    summary = judged(records, events_of(records, [800] * 9 + [0]), "cost.p95<$0.0005", "cost.mean<$0.0005")
    assert [target.verdict for target in summary.targets] == ["undecided", "pass"]


def test_hits_go_to_the_segment_that_shares_a_prefix():
    records = requests()
    for one in records:
        one.segment = "chat" if one.index % 2 else "unique"
        one.shared_tokens = 800 if one.index % 2 else None
    segments = [SegmentEntry(name="chat"), SegmentEntry(name="unique")]
    targets = ("chat:cache.hits>70%", "unique:cache.hits>10%")
    summary = judged(records, events_of(records, [0, 800]), *targets, segments=segments)
    assert [target.verdict for target in summary.targets] == ["pass", "fail"]


def test_the_replies_own_counts_come_first_and_a_run_without_an_engine_is_priced_as_before():
    told = requests(cached_tokens=0)
    assert judged(told, events_of(told)).cost_usd.per_request == pytest.approx(UNCACHED_USD)
    older = requests()
    assert judged(older, events_of(older), engine=None).cost_usd.per_request == pytest.approx(UNCACHED_USD)


def test_a_live_run_its_report_and_its_evidence_agree(serve, bench, cli):
    vllm = Vllm(hits_each=800)
    flags = f"--requests 60 --input-tokens 1000 --shared-prefix 80% --target cache.hits>50% {PRICE_FLAGS}"
    run = bench(serve(vllm.post, models=vllm.get).url, flags)
    assert (run.at("verdict"), run.at("cost_usd.per_request")) == ("pass", pytest.approx(CACHED_USD))
    again = cli(f"report {run.at('run')} --json --evidence pack")
    assert (again.at("cost_usd"), again.at("targets")) == (run.at("cost_usd"), run.at("targets"))
    assert cli("verify pack").code == 0


def test_resent_prompts_are_noticed_without_a_flag(serve, bench):
    Path("prompts.txt").write_text("\n".join(f"{number} " + "word " * 1000 for number in range(3)))
    vllm = Vllm(hits_each=990)
    run = bench(serve(vllm.post, models=vllm.get).url, "--requests 3 --prompts prompts.txt")
    assert "--salt-prompts" in run.warnings["unexpected_cache_hits"]


@pytest.mark.parametrize(("kv_use", "preemptions"), [(0.99, 3), (0.6, 0)])
def test_a_full_kv_cache_and_preemptions_get_a_warning(kv_use, preemptions):
    points = {"server_kv_use": [(5, 0.2), (9, kv_use)], "server_preemptions_total": [(0, 8), (31, 8 + preemptions)]}
    fields = {"engine": EngineInfo(kv_tokens=40000), "settings": {"metrics": "u"}, "timeline": Timeline(points)}
    warnings = {warning.code: warning.message for warning in summary_of(requests(), **fields).warnings}
    if preemptions:
        assert "40,000 tokens was up to 99% full" in warnings["kv_cache_full"]
        assert "3 preemptions" in warnings["preemptions"]
    else:
        assert not warnings


def test_no_ask_server_sends_only_the_load(serve, bench):
    server = serve(models=Vllm().get)
    run = bench(server.url, "--requests 1 --no-ask-server")
    assert (run.code, server.gets, run.at("server")) == (0, [], None)


@pytest.mark.parametrize("url", ["https://api.openai.com", "https://api.groq.com/openai/v1"])
def test_a_providers_host_is_not_asked(url, monkeypatch):

    monkeypatch.setattr(Endpoint, "route", property(lambda _: pytest.fail("the host was looked up")))
    monkeypatch.setenv("TRILEMMA_API_KEY", "a-key")
    settings = from_keywords(RunSettings, url=url)
    assert fetch_server_info(settings, Endpoint(settings), ["m"]).facts["server"].startswith("hosted API")
