"""The router's APGR beside prompt length, over five splits.

usage: python -m benchmarks.routing DATA [VECTORS]

DATA is a folder with routing_gsm8k.jsonl.gz and routing_mmlu.jsonl.gz, made from RouteLLM's evaluation files, each with
prompt, weak, strong and contaminated, and MMLU with subject. Embedding them takes three minutes; VECTORS is a folder
that keeps the vectors. A split is five folds, so each row is scored once by a router that was trained without it.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.semantic_cache import vectors_of
from trilemma.jobs.router_results import Pricing, read_results
from trilemma.pipeline.models.encoders import embedder
from trilemma.pipeline.models.names import EMBEDDER
from trilemma.pipeline.routing import training
from trilemma.pipeline.routing.curves import Ranking, skill_of

SPLITS = 5


def measure(data, kept, name, group=None):
    results = read_results(data / f"routing_{name}.jsonl.gz", {"group": group}, Pricing(), None)
    vectors, gains = vectors_of(results.prompts, embedder(EMBEDDER), kept / name), results.scores[1] - results.scores[0]
    began = time.thread_time()
    rows = training.rows_of(results.prompts, [vectors[prompt] for prompt in results.prompts])
    each_ms = 1000 * (time.thread_time() - began) / len(rows)
    length = Ranking(-np.array([len(prompt) for prompt in results.prompts], float))
    splits = [Ranking(training.crossed(rows, gains, training.folds_of(results.groups, seed))) for seed in range(SPLITS)]
    apgrs = [own.apgr(gains, np.ones(len(gains))) for own in splits]
    print(f"{name}, held out by {group or 'prompt'}: {len(rows):,} rows, features in {each_ms:.2f} ms each")
    print(
        f"  APGR {np.mean(apgrs):.3f}, from {min(apgrs):.3f} to {max(apgrs):.3f}. The first split, with 95% intervals:"
    )
    groups = np.unique(np.array(results.groups, object), return_inverse=True)[1]
    for way, own in skill_of(splits[0], length, gains, groups)._asdict().items():
        print(f"  {way:12}{own.value:.3f} ({own.low:.3f} to {own.high:.3f})")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        for case in (["gsm8k"], ["mmlu"], ["mmlu", "subject"]):
            measure(Path(sys.argv[1]), Path(sys.argv[2] if sys.argv[2:] else scratch), *case)
