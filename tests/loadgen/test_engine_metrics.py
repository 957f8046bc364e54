"""Each engine's Prometheus page, read under one set of names."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine_pages import vllm_page
from trilemma.loadgen.engine_metrics import MetricsPage, UnreadableError
from trilemma.records.manifest import EngineInfo

PAGES = {
    "vllm": """
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="a} \\"b"} 1.0
vllm:num_requests_waiting{engine="1",model_name="a"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.5
vllm:prefix_cache_hits_total 10
vllm:prefix_cache_hits_created 1.7e9
vllm:prefix_cache_queries_total 40
vllm:request_prefill_time_seconds_bucket{le="+Inf"} 99
vllm:request_prefill_time_seconds_sum 5 1700000000000
""",
    "sglang": """
sglang_num_queue_reqs{tp_rank="0"} 3
sglang_num_queue_reqs{tp_rank="1"} 3
sglang:token_usage 0.5
sglang:cached_tokens_total 10
sglang:prompt_tokens_total 40
sglang:per_stage_req_latency_seconds_sum{stage="prefill_forward"} 5
sglang:per_stage_req_latency_seconds_sum{stage="request_process"} 77
""",
    "tgi": """
tgi_queue_size 3
tgi_batch_inference_duration_sum{method="prefill"} 5
tgi_batch_current_size NaN
""",
    "llama.cpp": """
llamacpp:requests_deferred 3
llamacpp:prompt_tokens_cached_total 10
llamacpp:prompt_tokens_total 30
llamacpp:prompt_tokens_seconds 19
llamacpp:prompt_seconds_total 5
""",
}


@pytest.mark.parametrize(("server", "count"), [("vllm", 5), ("sglang", 5), ("tgi", 2), ("llama.cpp", 4)])
def test_each_servers_metrics_get_the_same_names(server, count):
    due = {"waiting": 3, "prefill_s_total": 5, "cache_hits_total": 10, "cache_queries_total": 40, "kv_use": 0.5}
    assert MetricsPage(PAGES[server]).readings() == {
        f"server_{name}": value for name, value in list(due.items())[:count]
    }


def test_sglangs_priorities_and_ranks_count_once():
    lines = []
    for dp_rank, tp_rank in itertools.product(range(2), range(4)):
        ranks = f'dp_rank="{dp_rank}",tp_rank="{tp_rank}",moe_ep_rank="{tp_rank}",pp_rank="0"'
        lines.append(f'sglang:queue_time_seconds_sum{{{ranks},priority=""}} 5')
        lines.append(f'sglang:max_total_num_tokens{{{ranks},priority=""}} 1000')
        for priority, running in {"": 3, "0": 1, "7": 2}.items():
            lines.append(f'sglang:num_running_reqs{{{ranks},priority="{priority}"}} {running if tp_rank == 0 else 0}')
    lines += ['sglang:prompt_tokens_total{priority=""} 30', 'sglang:prompt_tokens_total{priority="7"} 10']
    page = MetricsPage("\n".join(lines))
    assert page.readings() == {
        "server_running": 6,
        "server_queue_s_total": 10,
        "server_cache_queries_total": 40,
        "server_cache_hits_total": 0,
    }
    assert page.engine_settings() == EngineInfo(name="SGLang", kv_tokens=2000, data_parallel=2)


def test_tensorrt_llms_metrics_and_settings():
    page = MetricsPage("""trtllm_num_requests_waiting{dp_rank="0",pid="7"} 3
trtllm_kv_cache_utilization 0.5
trtllm_prompt_tokens_total 40
trtllm_prompt_cached_tokens_total 10
trtllm_prompt_cached_tokens_per_request_sum 10
trtllm_kv_cache_max_blocks 100
trtllm_kv_cache_tokens_per_block 32
trtllm_kv_cache_config_info{enable_block_reuse="False",cache_dtype="fp8"} 1
""")
    expected = {"waiting": 3, "kv_use": 0.5, "cache_hits_total": 10, "cache_queries_total": 40}
    assert page.readings() == {f"server_{name}": value for name, value in expected.items()}
    engine = page.engine_settings()
    assert (engine.name, engine.kv_tokens, engine.prefix_caching, engine.kv_dtype) == (
        "TensorRT-LLM",
        3200,
        False,
        "fp8",
    )


def test_only_the_runs_model_counts_on_a_shared_page():
    text = (vllm_page(hits=5) + vllm_page(hits=70).replace(b'"m"', b'"other"')).decode()
    assert MetricsPage(text, ["m"]).readings()["server_cache_hits_total"] == 5
    assert MetricsPage(text, ["an-alias"]).readings()["server_cache_hits_total"] == 75
    assert MetricsPage(text, ["m"]).engine_settings().kv_tokens is None


def test_data_parallel_engines_add_up_and_older_vllm_gives_blocks():
    text = (vllm_page() + vllm_page().replace(b'engine="0"', b'engine="1"')).decode()
    assert MetricsPage(text).engine_settings().kv_tokens == 80000
    older = vllm_page().replace(b'"40000"', b'"None"').replace(b'"2500"', b'"10"').decode()
    assert MetricsPage(older).engine_settings().kv_tokens == 160


@given(st.lists(st.tuples(st.integers(0, 450), st.text('{}",=\\ \n#9eN-', max_size=3)), max_size=4))
def test_a_damaged_page_is_read_or_called_unreadable(edits):
    text = vllm_page().decode()
    for position, piece in edits:
        text = text[:position] + piece + text[position + 1 :]
    try:
        readings = MetricsPage(text).readings()
    except UnreadableError:
        return
    assert all(0 <= value < 1e16 for value in readings.values())
    assert MetricsPage(text).engine_settings().name == "vLLM"
