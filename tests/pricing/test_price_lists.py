"""List prices agree with the catalog's own arithmetic."""

from datetime import UTC, datetime

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trilemma.errors import InputError
from trilemma.pricing.price_lists import list_prices

NOON, LATER = (datetime(2026, month, 1, 12, tzinfo=UTC) for month in (6, 12))
MODELS = [("openai", "gpt-4o-mini"), ("anthropic", "claude-sonnet-4-5"), ("google", "gemini-2.5-pro")]
MODELS += [("deepseek", "deepseek-chat")]
LISTED = {pair: list_prices(pair[1], url="", provider=pair[0], at_unix=NOON.timestamp()) for pair in MODELS}


@given(st.sampled_from(MODELS), st.integers(1, 400_000), st.integers(0, 9000), st.floats(0, 1), st.integers(0, 47))
def test_costs_match_the_catalogue_and_stay_under_the_ceiling(pair, input, output, cached_share, hours):
    cached = int(input * cached_share)
    at = NOON.timestamp() + hours * 3600 + 60
    usage = genai_prices.Usage(input_tokens=input, output_tokens=output, cache_read_tokens=cached)
    due = genai_prices.calc_price(
        usage, pair[1], provider_id=pair[0], genai_request_timestamp=datetime.fromtimestamp(at, UTC)
    )
    cost = float(LISTED[pair].cost(at, input, output, cached))
    assert cost == pytest.approx(float(due.total_price), rel=1e-9)
    assert cost <= LISTED[pair].max_cost(input, output) * (1 + 1e-9)


def test_the_url_names_the_provider_and_a_model_name_alone_does_not():
    assert "openai/gpt-4o-mini" in list_prices("gpt-4o-mini", url="https://api.openai.com/v1", at_unix=0).entry
    assert list_prices("gpt-4o-mini", url="https://llm.example/v1", at_unix=0) is None
    assert list_prices("no-such-model", url="https://api.openai.com/v1", at_unix=0) is None


def test_a_misspelt_provider_is_refused():
    with pytest.raises(InputError, match="did you mean openai"):
        list_prices("gpt-4o", url="", provider="opnai", at_unix=0)


@pytest.mark.parametrize(("tier", "context"), [("batch", {"processing": "batch"}), ("flex", {"service_tier": "flex"})])
def test_batch_and_flex_rates_match_the_catalogue(tier, context):
    usage = genai_prices.Usage(input_tokens=1000, output_tokens=500)
    due = genai_prices.calc_price(
        usage, "gpt-5", provider_id="openai", genai_request_timestamp=LATER, price_context=context
    )
    standard, discounted = (
        float(
            list_prices("gpt-5", url="", provider="openai", at_unix=LATER.timestamp(), service_tier=name).cost(
                LATER.timestamp(), 1000, 500
            )
        )
        for name in (None, tier)
    )
    assert discounted == pytest.approx(float(due.total_price))
    assert discounted == pytest.approx(standard / 2)
    assert "standard rates" in list_prices("gpt-5", url="", provider="openai", at_unix=1.76e9, service_tier=tier).entry
