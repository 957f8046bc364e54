"""Measures the quality and the speed of searching an index.

usage: python -m benchmarks.retrieval quality | speed DATA [--index FOLDER] [--split test]

DATA is a folder with scifact_corpus.jsonl.gz (id, title, text) and scifact_queries.jsonl.gz (id, split, text,
relevant), made from SciFact (Wadden et al. 2020) as BEIR splits it. Embedding it takes minutes, and --index keeps that
work for the next run. `speed` wants a quiet machine.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command sets it

import numpy as np
import psutil
from msgspec.structs import replace

from benchmarks.harness import TRILEMMA, print_header, print_row
from trilemma.assistant.index_files import AccessLabels, open_index_writer, read_index, read_index_manifest
from trilemma.assistant.models import load_classifier
from trilemma.assistant.request import Principal
from trilemma.assistant.search import SearchIndex, load_index_embedder, quantize, rerank
from trilemma.assistant.settings import DEFAULT_RERANK_DEPTH, DEFAULT_RERANKER

ANYONE = Principal("", frozenset(), {})
PASSAGES = 50
RESAMPLES = 10_000
CHUNKS = 100_000
SEARCHES = 1000


def ndcg(passages, relevant):
    """Returns the nDCG at 10 documents. A document ranks where its best passage does."""
    rows = list(dict.fromkeys(passage.row for passage in passages))[:10]
    gains = 1 / np.log2(np.arange(2, 12))
    return sum(gains[place] for place, row in enumerate(rows) if row in relevant) / gains[: len(relevant)].sum()


def format_mean(values, sign=""):
    """Formats a mean with its 95% bootstrap interval."""
    means = values[np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))].mean(1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{values.mean():{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def print_quality(folder, queries):
    """Prints the nDCG of each way to search, and its difference from the fused search."""
    index = SearchIndex(folder)
    reranker = load_classifier(DEFAULT_RERANKER)
    scores = defaultdict(list)
    rerank_ms = []
    for query in queries:
        text = query["text"]
        vector = index.embedder.embed(text)
        bm25 = index.search(text, vector, ANYONE, PASSAGES, dense_share=0)
        dense = index.search(text, vector, ANYONE, PASSAGES, dense_share=1)
        fused = index.search(text, vector, ANYONE, PASSAGES)
        start = time.perf_counter()
        reranked = rerank(reranker, text, fused[:DEFAULT_RERANK_DEPTH], lambda: False)[0]
        rerank_ms.append((time.perf_counter() - start) * 1000)
        rankings = {
            "BM25 alone": bm25,
            "Dense alone": dense,
            "Fused": fused,
            "Fused and reranked": reranked + fused[DEFAULT_RERANK_DEPTH:],
            f"The {DEFAULT_RERANK_DEPTH} reranked passages alone": reranked,
        }
        for name, passages in rankings.items():
            scores[name].append(ndcg(passages, set(query["relevant"])))

    print(f"{len(queries)} queries, {len(index):,} chunks")
    print_header("Search", "nDCG@10", "Less fused")
    for name, ndcgs in scores.items():
        difference = "" if name == "Fused" else format_mean(np.array(ndcgs) - scores["Fused"], "+")
        print_row(name, format_mean(np.array(ndcgs)), difference)
    p50, p99 = np.percentile(rerank_ms, [50, 99])
    print(f"Reranking: {p50:.0f} ms at p50, {p99:.0f} ms at p99")


def write_large_index(folder, out, *, restricted):
    """Writes an index of CHUNKS chunks, and returns their vectors before quantization.

    It repeats the real texts. Each vector is a real one, moved towards another and by noise. In a restricted index each
    document has a tenant, a group and metadata.
    """
    manifest, parts = read_index(folder)
    real = [(document, chunk) for part in parts.values() for document in part for chunk in document.chunks]
    real_vectors = np.array([np.frombuffer(chunk.vector, np.int8) for _, chunk in real], np.float32)
    real_vectors /= np.linalg.norm(real_vectors, axis=1, keepdims=True)
    rng = np.random.default_rng(0)
    vectors = real_vectors[np.arange(CHUNKS) % len(real)] + 0.3 * real_vectors[rng.integers(len(real), size=CHUNKS)]
    vectors += 0.01 * rng.standard_normal(vectors.shape, np.float32)
    with open_index_writer(out, print) as store:
        store.set_embedder(manifest.embedder, manifest.probe)
        for number, vector in enumerate(vectors):
            document, chunk = real[number % len(real)]
            chunk = replace(chunk, text=f"{chunk.text} {number}", vector=quantize(vector).tobytes())
            if restricted:
                tenant = "large" if number % 2 else f"small{number % 100}"
                labels = AccessLabels(tenant, (f"group{number % 7}",), (("year", str(2020 + number % 3)),))
                document = replace(document, labels=labels)
            origin = replace(document.origin, key=str(number))
            store.put(replace(document, row=str(number), chunks=(chunk,), origin=origin).with_digest())
        store.save()
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def print_search_times(name, index, searches, principal):
    """Prints the percentiles of the time that a search takes."""
    times_ms = []
    for number in range(SEARCHES):
        start = time.perf_counter()
        index.search(*searches[number % len(searches)], principal, DEFAULT_RERANK_DEPTH)
        times_ms.append((time.perf_counter() - start) * 1000)
    p50, p99 = np.percentile(times_ms, [50, 99])
    print_row(name, f"{p50:.1f} ms", f"{p99:.1f} ms")


def print_footprint(folder):
    """Prints an index's size and the time to open it. It runs in a fresh process, to measure the memory."""
    load_index_embedder(read_index_manifest(folder), folder)
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    index = SearchIndex(folder)
    open_s = time.perf_counter() - start
    memory = psutil.Process().memory_info().rss - before
    start = time.perf_counter()
    disk = sum(file.stat().st_size for file in folder.iterdir())
    read_index_manifest(folder)
    print(
        f"{len(index):,} chunks: {disk / 1e6:.0f} MB on disk, {memory / 1e6:.0f} MB in memory, opened in {open_s:.1f} s"
    )
    print(f"Its version is read in {(time.perf_counter() - start) * 1000:.1f} ms")


def print_speed(folder, queries, scratch):
    """Prints the size, recall and search times of a large index."""
    vectors = write_large_index(folder, scratch / "open", restricted=False)
    code = "import sys; from benchmarks.retrieval import Path, print_footprint; print_footprint(Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, scratch / "open"], check=True)
    index = SearchIndex(scratch / "open")
    searches = [(query["text"], index.embedder.embed(query["text"])) for query in queries]
    recalls = []
    for text, vector in searches:
        found = {int(passage.row) for passage in index.search(text, vector, ANYONE, 10, dense_share=1)}
        exact = np.argpartition(vectors @ vector, -10)[-10:].tolist()
        recalls.append(len(found.intersection(exact)) / 10)
    print(f"Dense recall at 10, against exact float32: {format_mean(np.array(recalls))}")
    print_header("The reader sees", "p50", "p99")
    print_search_times("everything", index, searches, ANYONE)
    write_large_index(folder, scratch / "restricted", restricted=True)
    index = SearchIndex(scratch / "restricted")
    groups = [f"group{number}" for number in range(7)]
    print_search_times("50%, by tenant", index, searches, Principal("large", frozenset(groups), {}))
    narrow = Principal("large", frozenset(groups[:4]), {"year": ("2020", "2021")})
    print_search_times("19%, by tenant, groups and metadata", index, searches, narrow)
    print_search_times("1%, by tenant", index, searches, Principal("small0", frozenset(groups), {}))


def main():
    """Indexes the corpus, and runs one of the two benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--index", type=Path)
    parser.add_argument("--split", choices=["test", "train"], default="test")
    options = parser.parse_args()
    with gzip.open(options.data / "scifact_queries.jsonl.gz") as lines:
        queries = [query for query in map(json.loads, lines) if query["split"] == options.split]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.index or Path(scratch, "index")
        corpus = options.data / "scifact_corpus.jsonl.gz"
        subprocess.run([*TRILEMMA, "index", corpus, "--out", folder], check=True)
        if options.what == "quality":
            print_quality(folder, queries)
        else:
            print_speed(folder, queries, Path(scratch))


if __name__ == "__main__":
    main()
