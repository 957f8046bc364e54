"""How well and how quickly an index is searched.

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
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command sets it

import numpy as np
import psutil
from msgspec.structs import replace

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
    """At 10 documents, each placed where its best passage is."""
    rows = list(dict.fromkeys(passage.row for passage in passages))[:10]
    gains = 1 / np.log2(np.arange(2, 12))
    return sum(gains[place] for place, row in enumerate(rows) if row in relevant) / gains[: len(relevant)].sum()


def interval(values, sign=""):
    means = values[np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))].mean(1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{values.mean():{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def quality(folder, queries):
    index = SearchIndex(folder)
    model = load_classifier(DEFAULT_RERANKER)
    rows = []
    spent = []
    for query in queries:
        text = query["text"]
        vector = index.embedder.embed(query["text"])
        alone = [index.search(text, vector, ANYONE, PASSAGES, dense_share=share) for share in (0, 1)]
        fused = index.search(text, vector, ANYONE, PASSAGES)
        start = time.perf_counter()
        reranked = rerank(model, text, fused[:DEFAULT_RERANK_DEPTH], lambda: False)[0]
        spent.append((time.perf_counter() - start) * 1000)
        orders = [*alone, fused, reranked + fused[DEFAULT_RERANK_DEPTH:], reranked]
        rows.append([ndcg(order, set(query["relevant"])) for order in orders])
    scores = np.array(rows).T
    names = [
        "BM25 alone",
        "Dense alone",
        "Fused",
        "Fused and reranked",
        f"The {DEFAULT_RERANK_DEPTH} reranked passages alone",
    ]
    print(f"{len(queries)} queries, {len(index):,} chunks\n| Search | nDCG@10 | Less fused |\n|---|---|---|")
    for name, ndcgs in zip(names, scores, strict=True):
        difference = "" if name == "Fused" else interval(ndcgs - scores[2], "+")
        print(f"| {name} | {interval(ndcgs)} | {difference} |")
    print("Reranking: {:.0f} ms at p50, {:.0f} ms at p99".format(*np.percentile(spent, [50, 99])))


def derive(folder, out, *, restricted):
    """Real texts, repeated. Each vector is a real one, moved towards another and by noise. Gives them unrounded."""
    manifest, parts = read_index(folder)
    real = [(document, chunk) for part in parts.values() for document in part for chunk in document.chunks]
    seeds = np.array([np.frombuffer(chunk.vector, np.int8) for _, chunk in real], np.float32)
    seeds /= np.linalg.norm(seeds, axis=1, keepdims=True)
    random = np.random.default_rng(0)
    vectors = seeds[np.arange(CHUNKS) % len(real)] + 0.3 * seeds[random.integers(len(real), size=CHUNKS)]
    vectors += 0.01 * random.standard_normal(vectors.shape, np.float32)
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


def timed(name, index, asked, reader):
    spent = []
    for number in range(SEARCHES):
        start = time.perf_counter()
        index.search(*asked[number % len(asked)], reader, DEFAULT_RERANK_DEPTH)
        spent.append((time.perf_counter() - start) * 1000)
    print("| {} | {:.1f} ms | {:.1f} ms |".format(name, *np.percentile(spent, [50, 99])), flush=True)


def footprint(folder):
    """In a process of its own, with the embedder already loaded."""
    load_index_embedder(read_index_manifest(folder), folder)
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    index = SearchIndex(folder)
    took = time.perf_counter() - start
    held = psutil.Process().memory_info().rss - before
    start = time.perf_counter()
    disk = sum(file.stat().st_size for file in folder.iterdir())
    read_index_manifest(folder)
    print(f"{len(index):,} chunks: {disk / 1e6:.0f} MB on disk, {held / 1e6:.0f} MB in memory, opened in {took:.1f} s")
    print(f"Its version is read in {(time.perf_counter() - start) * 1000:.1f} ms")


def speed(folder, queries, scratch):
    vectors = derive(folder, scratch / "open", restricted=False)
    code = "import sys; from benchmarks.retrieval import Path, footprint; footprint(Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, scratch / "open"], check=True)
    index = SearchIndex(scratch / "open")
    asked = [(query["text"], index.embedder.embed(query["text"])) for query in queries]
    shares = []
    for text, vector in asked:
        found = {int(passage.row) for passage in index.search(text, vector, ANYONE, 10, dense_share=1)}
        shares.append(len(found.intersection(np.argpartition(vectors @ vector, -10)[-10:].tolist())) / 10)
    print(f"Dense recall at 10, against exact float32: {interval(np.array(shares))}")
    print("| The reader sees | p50 | p99 |\n|---|---|---|")
    timed("everything", index, asked, ANYONE)
    derive(folder, scratch / "restricted", restricted=True)
    index = SearchIndex(scratch / "restricted")
    groups = [f"group{number}" for number in range(7)]
    timed("50%, by tenant", index, asked, Principal("large", frozenset(groups), {}))
    narrow = Principal("large", frozenset(groups[:4]), {"year": ("2020", "2021")})
    timed("19%, by tenant, groups and metadata", index, asked, narrow)
    timed("1%, by tenant", index, asked, Principal("small0", frozenset(groups), {}))


def main():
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
        subprocess.run([sys.executable, "-m", "trilemma", "index", corpus, "--out", folder], check=True)
        if options.what == "quality":
            quality(folder, queries)
        else:
            speed(folder, queries, Path(scratch))


if __name__ == "__main__":
    main()
