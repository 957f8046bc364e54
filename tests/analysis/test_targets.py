import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma import units
from trilemma.analysis.targets import Target
from trilemma.errors import InputError


@pytest.mark.parametrize(
    ("text", "share", "limit"),
    [
        ("ttft.p95<1.5s", 0.95, 1500),
        (" TTFT.P999 <= 100 ms ", 0.999, 100),
        ("itl.p99.9<100ms", 0.999, 100),
        ("e2e.tm99<1m30s", 0.99, 90_000),
        ("cost.mean<$0.02", 1, 0.02),
        ("cost.month<12000usd", 1, 12_000),
        ("errors<1%", 1, 0.01),
        ("throughput.tokens>120k/min", 1, 2000),
        ("throughput.requests>500/s", 1, 500),
        ("cache.hits>40%", 1, 0.4),
        ("quality>90%", 1, 0.9),
        ("burst.degraded<30s", 1, 30_000),
        ("autoscale.lag<30s", 1, 30_000),
        ("failover.lost<=0", 1, 0),
    ],
)
def test_targets_parse(text, share, limit):
    target = Target.parse(text)
    assert (target.share, target.limit) == (share, pytest.approx(limit))
    assert Target.parse(target.text) == target


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("ttft<1s", "ttft.p95<1s"),
        ("ttft.p95", "quotes"),
        ("tfft.p95<1s", "did you mean ttft"),
        ("ttft.p95<500", "with a unit"),
        ("ttft.p95<5usd", "with a unit"),
        ("ttft.p95<-1s", "with a unit"),
        ("ttft.p95<1,5s", "with a unit"),
        ("ttft.p95>1s", "upper limit"),
        ("ttft.p100<1s", "max"),
        ("ttft.p0<1s", "not a statistic"),
        ("errors<0.5", "% sign"),
        ("errors<0%", "errors<=0"),
        ("throughput>5/s", "throughput.tokens or throughput.requests"),
        ("throughput.tokens>100", "20/s"),
        ("ttft.p95<1s,errors<1%", "one limit"),
    ],
)
def test_a_wrong_target_names_the_fix(text, fix):
    with pytest.raises(InputError, match=fix):
        Target.parse(text)


@given(st.sampled_from(["ttft.p95<", "errors<", "cost.mean<", "throughput.tokens>", "failover.lost<", ""]), st.text())
def test_any_text_is_a_target_or_an_input_error(opening, rest):
    with contextlib.suppress(InputError):
        assert Target.parse(opening + rest).limit >= 0


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        (units.format_ms(1500), "1.50 s"),
        (units.format_ms(42.94), "42.9 ms"),
        (units.format_usd(0.0000021), "$0.00000210"),
        (units.format_usd(12_000), "$12,000"),
        (units.format_share(0.0125), "1.25%"),
    ],
)
def test_figures_are_shown_without_exponents(shown, text):
    assert shown == text
