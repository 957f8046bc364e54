"""A vLLM worker with no model. Each step takes a known time, and every token that it generates is the same word.

    step = step_ms + token_ms x (tokens in the step) + decode_ms x (requests that decode in the step)

Those times and `kv_tokens` come from vLLM's `--additional-config`.
"""

import json
import time
from pathlib import Path

import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

WORD = "Ġword"  # the vocabulary writes a leading space as Ġ


class SleepingWorker(WorkerBase):
    def init_device(self):
        self.device = torch.device("cpu")
        self.settings = self.vllm_config.additional_config
        self.known_tokens = {}  # of each request: its prompt, and what it has generated
        self.decoding = set()
        self.step_ended = 0.0

    def load_model(self, **_options):
        tokenizer = json.loads(Path(self.model_config.model, "tokenizer.json").read_text(encoding="utf-8"))
        self.word_id = tokenizer["model"]["vocab"][WORD]

    def get_kv_cache_spec(self):
        block_size = self.cache_config.block_size
        return {"layer": FullAttentionSpec(block_size=block_size, num_kv_heads=1, head_size=32, dtype=torch.bfloat16)}

    def determine_available_memory(self):
        layer = self.get_kv_cache_spec()["layer"]
        return self.settings["kv_tokens"] // layer.block_size * layer.page_size_bytes

    def execute_model(self, scheduled):
        started = time.monotonic()
        for request_id in scheduled.finished_req_ids:
            self.known_tokens.pop(request_id, None)
        if not scheduled.num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT

        earlier = scheduled.scheduled_cached_reqs
        computed = dict(zip(earlier.req_ids, earlier.num_computed_tokens, strict=True))
        for request in scheduled.scheduled_new_reqs:
            computed[request.req_id] = request.num_computed_tokens
            self.known_tokens[request.req_id] = len(request.prompt_token_ids)

        generated = {}
        for request_id, count in scheduled.num_scheduled_tokens.items():
            if computed[request_id] + count < self.known_tokens[request_id]:
                generated[request_id] = []  # a chunk that does not end its prompt
            else:
                generated[request_id] = [self.word_id]
                self.known_tokens[request_id] += 1

        duration_ms = self.settings["step_ms"]
        duration_ms += self.settings["token_ms"] * scheduled.total_num_scheduled_tokens
        duration_ms += self.settings["decode_ms"] * len(self.decoding & generated.keys())
        self.decoding = {request_id for request_id, tokens in generated.items() if tokens}
        self.spend(started, duration_ms)
        return ModelRunnerOutput(
            req_ids=list(generated),
            req_id_to_index={request_id: index for index, request_id in enumerate(generated)},
            sampled_token_ids=list(generated.values()),
        )

    def spend(self, started, duration_ms):
        """Sleeps until the step is over.

        On a GPU, vLLM schedules the next step while this one runs. So a step that closely follows another is timed from
        that one's end, which keeps the scheduler's own CPU time out of the step times.
        """
        duration_s = duration_ms / 1000
        if started - self.step_ended < self.settings["step_ms"] / 2000:
            started = self.step_ended
        self.step_ended = started + duration_s
        time.sleep(max(0.0, self.step_ended - time.monotonic()))

    # vLLM asks the rest of every worker while it starts.

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def initialize_from_config(self, _kv_cache_config):
        pass

    def update_max_model_len(self, _tokens):
        pass

    def reset_encoder_cache(self):
        pass

    def get_kv_connector_handshake_metadata(self):
        pass
