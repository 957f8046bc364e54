"""Runs requests through vLLM's engine core on a virtual clock, so that its scheduler's decisions are repeatable.

usage: replay.py CASES.json RESULTS.json

Each case has vLLM's `flags`, and `requests` in the order of arrival. A request has `arrival_ms`, `input_tokens`,
`output_tokens` and a `chain` of [name, tokens] pieces that its prompt begins with. Pieces of one name begin alike.
"""

import json
import random
import sys
from collections import deque
from pathlib import Path

from sleeping_worker import SleepingWorker
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request

TOKEN_IDS = range(1000, 40_000)


class VirtualWorker(SleepingWorker):
    clock_ms = 0.0

    def spend(self, _started, duration_ms):
        self.clock_ms += duration_ms


def prompt_of(number, request):
    tokens = []
    for name, length in request["chain"]:
        tokens += random.Random(f"piece {name}").choices(TOKEN_IDS, k=length)
    return tokens + random.Random(f"request {number}").choices(TOKEN_IDS, k=request["input_tokens"] - len(tokens))


def replay(engine_args, requests):
    """Returns each request's times, its cached tokens and how often it was preempted."""
    core = EngineCore(engine_args.create_engine_config(), UniProcExecutor, log_stats=True)
    worker = core.model_executor.driver_worker.worker
    coming = deque(enumerate(requests))
    sent = []
    results = [{} for _ in requests]
    while coming or core.scheduler.has_unfinished_requests():
        if not core.scheduler.has_unfinished_requests():
            worker.clock_ms = max(worker.clock_ms, coming[0][1]["arrival_ms"])
        while coming and coming[0][1]["arrival_ms"] <= worker.clock_ms:
            number, request = coming.popleft()
            sampling = SamplingParams(max_tokens=request["output_tokens"], ignore_eos=True)
            prompt = prompt_of(number, request)
            sent.append(Request(str(number), prompt, sampling, None, block_hasher=core.request_block_hasher))
            core.add_request(sent[-1])
        outputs_by_client, _ = core.step()
        for outputs in outputs_by_client.values():
            for output in outputs.outputs:
                result = results[int(output.request_id)]
                if "first_ms" not in result:
                    result["first_ms"] = worker.clock_ms
                    result["cached"] = output.prefill_stats.num_cached_tokens
                result["end_ms"] = worker.clock_ms
    for request, result in zip(sent, results, strict=True):
        result["preemptions"] = request.num_preemptions
    return results


def main(cases_file, results_file):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    results = {}
    for name, case in json.loads(Path(cases_file).read_text()).items():
        flags = [*case["flags"], "--worker-cls", "__main__.VirtualWorker"]
        results[name] = replay(EngineArgs.from_cli_args(parser.parse_args(flags)), case["requests"])
    Path(results_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
