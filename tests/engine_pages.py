"""A scripted server with vLLM's pages, whose counters follow the requests that it answers."""

import threading

from tests.servers import DONE, delta, usage


def vllm_page(hits=0, queries=0, kv_use=0.1, preemptions=0, started=1000, caching=True):
    labels = '{engine="0",model_name="m"}'
    config = f'block_size="16",cache_dtype="fp8",enable_prefix_caching="{caching}",kv_cache_size_tokens="40000"'
    return f"""process_start_time_seconds {started}
vllm:cache_config_info{{{config},engine="0",num_gpu_blocks="2500"}} 1.0
vllm:num_requests_running{labels} 1
vllm:kv_cache_usage_perc{labels} {kv_use}
vllm:num_preemptions_total{labels} {preemptions}
vllm:prefix_cache_hits_total{labels} {hits}
vllm:prefix_cache_queries_total{labels} {queries}
""".encode()


class Vllm:
    """Each prompt has 1,000 tokens, of which `hits_each` are cached. `pages` replace routes, by their paths."""

    def __init__(self, hits_each=0, prefix="", pages=None):
        self.hits_each = hits_each
        self.prefix = prefix
        self.pages = pages or {}
        self.served = 0
        self._lock = threading.Lock()

    def post(self, call):
        with self._lock:
            self.served += 1
        call.stream([delta(content=" word"), delta(content=" word"), delta("stop"), usage(1000, 2), DONE])

    def get(self, call):
        path = call.target.removeprefix(self.prefix) if call.target.startswith(self.prefix) else None
        if path in self.pages:
            self.pages[path](call)
        elif path == "/v1/models":
            call.answer(200, {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 8192}]})
        elif path == "/version":
            call.answer(200, {"version": "0.33.0"})
        elif path == "/metrics":
            served = self.served
            call.answer(200, vllm_page(5000 + served * self.hits_each, 90_000 + served * 1000))
        else:
            call.answer(404, {})
