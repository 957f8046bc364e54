"""The semantic cache's precision and recall, on pairs and in a full cache.

usage: python -m benchmarks.semantic_cache DATA [VECTORS]

DATA is a folder with cache_qqp.jsonl.gz (Quora Question Pairs) and cache_paws.jsonl.gz (the test split of PAWS-Wiki),
each with id, a, b and label. Embedding them takes four minutes; VECTORS is a folder that keeps the vectors.
The rules were written on the even ids, and the calibration is fitted on them. Every figure is from the odd ids.
"""

import gzip
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import sparse

from trilemma.assistant.cache_calibration import count_hits, fit_calibration, summarize_fit
from trilemma.assistant.cache_matching import QuestionMatcher
from trilemma.assistant.cache_stage import SEMANTIC_CANDIDATES
from trilemma.assistant.training import LabelledPair, embed_all
from trilemma.records.storage import write_document

FALSE_HITS = 0.1
LOOKUPS = 10_000


def rows_in(data, name):
    with gzip.open(data / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def vectors_of(texts, embedder, stem):
    listed = stem.with_suffix(".json")
    matrix = stem.with_suffix(".npy")
    vectors = dict(zip(json.loads(listed.read_text()), np.load(matrix), strict=True)) if listed.exists() else {}
    if missing := [text for text in texts if text not in vectors]:
        vectors |= embed_all(missing, embedder, lambda *_: None)
        np.save(matrix, np.array(list(vectors.values())))
        listed.write_text(json.dumps(list(vectors)))
    return vectors


def halves(data, name, embedder, kept):
    rows = rows_in(data, f"cache_{name}")
    vectors = vectors_of([row[side] for row in rows for side in "ab"], embedder, kept / name)
    even, odd = (
        [LabelledPair(r["a"], r["b"], bool(r["label"])) for r in rows if r["id"] % 2 == half] for half in (0, 1)
    )
    return even, odd, vectors


def with_interval(estimate):
    return f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"


def by_cosine(threshold):
    return lambda _, vector, candidates: 0 if vector @ candidates[0][1] >= threshold else None


def cosine_threshold(pairs, vectors):
    ranked = sorted(((float(vectors[a] @ vectors[b]), label) for a, b, label in pairs), reverse=True)
    precisions = np.cumsum([label for _, label in ranked]) / np.arange(1, len(ranked) + 1)
    return ranked[np.flatnonzero(precisions >= 1 - FALSE_HITS)[-1]][0]


def on_pairs(name, ways, pairs, vectors):
    labels = np.array([pair.is_duplicate for pair in pairs])
    print(f"\n{name}: {len(pairs):,} pairs, {labels.sum():,} the same")
    for way, best in ways.items():
        accepted = np.array([best(b, vectors[b], [(a, vectors[a])]) is not None for a, b, _ in pairs])
        hits = count_hits(accepted, labels)
        figures = f"precision {with_interval(hits.precision)}  recall {with_interval(hits.recall)}"
        print(f"  {way:24}{figures}  accepts {accepted[~labels].mean():.1%} of those that differ")


def in_a_full_cache(ways, pairs, labelled, vectors, unlabelled_file):
    """A hit is right if labelled duplicates link the two, and wrong if a pair that differs joins their groups."""
    numbers = {text: number for number, text in enumerate(vectors)}
    ends = np.array([(numbers[a], numbers[b]) for a, b, label in labelled if label]).T
    links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(numbers),) * 2)
    group = dict(zip(numbers, sparse.csgraph.connected_components(links, directed=False)[1], strict=True))
    apart = {frozenset((group[a], group[b])) for a, b, label in labelled if not label}
    stored = dict.fromkeys(pair.a for pair in pairs)
    asked = [text for text in dict.fromkeys(pair.b for pair in pairs) if text not in stored][:LOOKUPS]
    texts = list(stored)
    matrix = np.array([vectors[text] for text in stored])
    groups = {group[text] for text in stored}
    answerable = sum(group[text] in groups for text in asked)
    nearest = []
    for start in range(0, len(asked), 500):
        for cosines in np.array([vectors[text] for text in asked[start : start + 500]]) @ matrix.T:
            nearest.append(
                sorted(
                    np.argpartition(-cosines, SEMANTIC_CANDIDATES)[:SEMANTIC_CANDIDATES], key=lambda at: -cosines[at]
                )
            )
    print(
        f"\nA cache of {len(texts):,} questions, {len(asked):,} new ones, {answerable:,} with a known duplicate in it"
    )
    unlabelled = {way: [] for way in ways}
    for way, best in ways.items():
        counts = Counter()
        times = []
        for question, places in zip(asked, nearest, strict=True):
            began = time.thread_time()
            at = best(question, vectors[question], [(texts[place], matrix[place]) for place in places])
            times.append(1000 * (time.thread_time() - began))
            if at is not None:
                both = frozenset((group[question], group[texts[places[at]]]))
                if len(both) == 1:
                    counts["right"] += 1
                elif both in apart:
                    counts["wrong"] += 1
                else:
                    counts["unlabelled"] += 1
                    unlabelled[way].append((question, texts[places[at]]))
        right = counts["right"]
        wrong = counts["wrong"]
        hits = counts.total()
        print(
            f"  {way:24}{hits} hits: {right} right, {wrong} wrong, {counts['unlabelled']} unlabelled; precision "
            f"{right / hits:.3f} to {1 - wrong / hits:.3f}, {right / (right + wrong):.3f} of the labelled; recall "
            f"{right / answerable:.3f}; CPU {np.median(times):.2f} ms, p99 {np.quantile(times, 0.99):.1f} ms"
        )
    unlabelled_file.write_text(json.dumps(unlabelled, indent=1))


def with_fewer_pairs(pairs, unseen, vectors, embedder, file):
    print("\nFive calibrations on random parts of the even ids, each tried on 4,000 odd ones")
    random = np.random.default_rng(0)
    labels = np.array([pair.is_duplicate for pair in unseen])
    for count in (1000, 4000):
        tried = []
        for _ in range(5):
            part = [pairs[at] for at in random.choice(len(pairs), count, replace=False)]
            found = fit_calibration(part, vectors, embedder, FALSE_HITS)
            if summarize_fit(part, found, FALSE_HITS, embedder.name).verdict == "pass":
                write_document(file, found.calibration)
                best = QuestionMatcher(calibration=file).find_best
                hits = count_hits(np.array([best(b, vectors[b], [(a, vectors[a])]) == 0 for a, b, _ in unseen]), labels)
                tried.append(f"{hits.precision.value:.2f}/{hits.recall.value:.2f}")
        print(f"  {count:,} pairs: {len(tried)} pass, with precision/recall {' '.join(tried)}")


def main(data, kept):
    plain = QuestionMatcher()
    file = kept / "calibration.json"
    even, odd, vectors = halves(data, "qqp", plain.embedder, kept)
    found = fit_calibration(even, vectors, plain.embedder, FALSE_HITS)
    stated = summarize_fit(even, found, FALSE_HITS, plain.embedder.name)
    print(stated.sentence, "It states precision", with_interval(stated.held_out["calibrated"].precision))
    write_document(file, found.calibration)
    calibrated = QuestionMatcher(calibration=file)
    threshold = cosine_threshold(even, vectors)
    ways = {
        f"cosine >= {threshold:.3f}": by_cosine(threshold),
        "default": plain.find_best,
        "calibrated": calibrated.find_best,
        "default, loose": lambda *lookup: plain.find_best(*lookup, loose=True),
        "calibrated, loose": lambda *lookup: calibrated.find_best(*lookup, loose=True),
    }
    on_pairs("Quora", ways, odd, vectors)
    on_pairs("PAWS", ways, *halves(data, "paws", plain.embedder, kept)[1:])
    in_a_full_cache(ways, odd, even + odd, vectors, kept / "unlabelled.json")
    with_fewer_pairs(even, odd[:4000], vectors, plain.embedder, kept / "smaller.json")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(sys.argv[2] if sys.argv[2:] else scratch))
