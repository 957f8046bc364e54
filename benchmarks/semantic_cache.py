"""Measures the semantic cache's precision and recall, on pairs and in a full cache.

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
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from trilemma.assistant.cache_calibration import count_hits, fit_calibration, summarize_fit
from trilemma.assistant.cache_matching import QuestionMatcher
from trilemma.assistant.cache_stage import SEMANTIC_CANDIDATES
from trilemma.assistant.training import LabeledPair, embed_all
from trilemma.records.storage import write_document

FALSE_HITS = 0.1
LOOKUPS = 10_000


def embed_with_cache(texts, embedder, stem):
    """Returns a vector for each text. The vectors are kept in two files named after `stem`, for the next run."""
    texts_file = stem.with_suffix(".json")
    matrix_file = stem.with_suffix(".npy")
    vectors = {}
    if texts_file.exists():
        vectors = dict(zip(json.loads(texts_file.read_text()), np.load(matrix_file), strict=True))
    missing = [text for text in texts if text not in vectors]
    if missing:
        vectors |= embed_all(missing, embedder, lambda *_: None)
        np.save(matrix_file, np.array(list(vectors.values())))
        texts_file.write_text(json.dumps(list(vectors)))
    return vectors


def load_pairs(data, name, embedder, cache_folder):
    """Returns a data set's pairs with even ids, those with odd ids, and the vector of each question."""
    with gzip.open(data / f"cache_{name}.jsonl.gz") as lines:
        rows = [json.loads(line) for line in lines]
    vectors = embed_with_cache([text for row in rows for text in (row["a"], row["b"])], embedder, cache_folder / name)
    even = []
    odd = []
    for row in rows:
        half = odd if row["id"] % 2 else even
        half.append(LabeledPair(row["a"], row["b"], bool(row["label"])))
    return even, odd, vectors


def format_estimate(estimate):
    """Formats a value with its interval."""
    return f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"


def cosine_matcher(threshold):
    """Returns the usual baseline, which takes the nearest candidate if its cosine similarity reaches a threshold."""

    def find_best(_question, vector, candidates):
        _, nearest_vector = candidates[0]
        return 0 if vector @ nearest_vector >= threshold else None

    return find_best


def cosine_threshold(pairs, vectors):
    """Returns the lowest cosine similarity at which these pairs have no more than FALSE_HITS."""
    ranked = sorted(((float(vectors[a] @ vectors[b]), label) for a, b, label in pairs), reverse=True)
    precisions = np.cumsum([label for _, label in ranked]) / np.arange(1, len(ranked) + 1)
    threshold, _ = ranked[np.flatnonzero(precisions >= 1 - FALSE_HITS)[-1]]
    return threshold


def accepted_pairs(find_best, pairs, vectors):
    """Returns for each pair whether its second question hits in a cache that holds only its first."""
    return np.array([find_best(b, vectors[b], [(a, vectors[a])]) is not None for a, b, _ in pairs])


def print_pair_results(data_name, matchers, pairs, vectors):
    """Prints each matcher's precision and recall on labelled pairs."""
    labels = np.array([pair.is_duplicate for pair in pairs])
    print(f"\n{data_name}: {len(pairs):,} pairs, {labels.sum():,} the same")
    for name, find_best in matchers.items():
        accepted = accepted_pairs(find_best, pairs, vectors)
        hits = count_hits(accepted, labels)
        figures = f"precision {format_estimate(hits.precision)}  recall {format_estimate(hits.recall)}"
        print(f"  {name:24}{figures}  accepts {accepted[~labels].mean():.1%} of those that differ")


class DuplicateGroups:
    """Groups the questions that labelled duplicates link, to judge a hit between any two questions."""

    def __init__(self, questions, pairs):
        numbers = {question: number for number, question in enumerate(questions)}
        ends = np.array([(numbers[a], numbers[b]) for a, b, is_duplicate in pairs if is_duplicate]).T
        links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(numbers), len(numbers)))
        _, groups = sparse.csgraph.connected_components(links, directed=False)
        self.group_of = dict(zip(numbers, groups, strict=True))
        self._different = {self._groups(a, b) for a, b, is_duplicate in pairs if not is_duplicate}

    def judge(self, question, hit):
        """Returns "right" within a group, "wrong" if a pair that differs joins the two groups, or "unlabelled"."""
        groups = self._groups(question, hit)
        if len(groups) == 1:
            return "right"
        return "wrong" if groups in self._different else "unlabelled"

    def _groups(self, a, b):
        return frozenset((self.group_of[a], self.group_of[b]))


def find_candidates(questions, stored, vectors):
    """Returns for each question the nearest stored questions with their vectors, nearest first."""
    matrix = np.array([vectors[text] for text in stored])
    candidates = []
    for start in range(0, len(questions), 500):
        batch = np.array([vectors[text] for text in questions[start : start + 500]])
        for cosines in batch @ matrix.T:
            rows = np.argpartition(-cosines, SEMANTIC_CANDIDATES)[:SEMANTIC_CANDIDATES]
            rows = rows[np.argsort(-cosines[rows], kind="stable")]
            candidates.append([(stored[row], matrix[row]) for row in rows])
    return candidates


def print_full_cache_results(matchers, pairs, groups, vectors, unlabelled_file):
    """Stores the first question of every pair, looks up the second ones, and prints how each matcher does."""
    stored = dict.fromkeys(pair.a for pair in pairs)
    questions = [text for text in dict.fromkeys(pair.b for pair in pairs) if text not in stored][:LOOKUPS]
    stored_groups = {groups.group_of[text] for text in stored}
    answerable = sum(1 for text in questions if groups.group_of[text] in stored_groups)
    candidate_lists = find_candidates(questions, list(stored), vectors)
    sizes = f"{len(stored):,} questions, {len(questions):,} new ones"
    print(f"\nA cache of {sizes}, {answerable:,} with a known duplicate in it")

    unlabelled = {name: [] for name in matchers}
    for name, find_best in matchers.items():
        counts = Counter()
        times_ms = []
        for question, candidates in zip(questions, candidate_lists, strict=True):
            start = time.thread_time()
            best = find_best(question, vectors[question], candidates)
            times_ms.append(1000 * (time.thread_time() - start))
            if best is None:
                continue
            hit, _ = candidates[best]
            judgment = groups.judge(question, hit)
            counts[judgment] += 1
            if judgment == "unlabelled":
                unlabelled[name].append((question, hit))
        right = counts["right"]
        wrong = counts["wrong"]
        hits = counts.total()
        print(
            f"  {name:24}{hits} hits: {right} right, {wrong} wrong, {counts['unlabelled']} unlabelled; precision "
            f"{right / hits:.3f} to {1 - wrong / hits:.3f}, {right / (right + wrong):.3f} of the labelled; recall "
            f"{right / answerable:.3f}; CPU {np.median(times_ms):.2f} ms, p99 {np.quantile(times_ms, 0.99):.1f} ms"
        )
    unlabelled_file.write_text(json.dumps(unlabelled, indent=1))


def print_small_calibrations(pairs, held_out, vectors, embedder, file):
    """Prints how calibrations on a few thousand pairs do on held-out pairs."""
    print("\nFive calibrations on random parts of the even ids, each tried on 4,000 odd ones")
    rng = np.random.default_rng(0)
    labels = np.array([pair.is_duplicate for pair in held_out])
    for count in (1000, 4000):
        passed = []
        for _ in range(5):
            sample = [pairs[index] for index in rng.choice(len(pairs), count, replace=False)]
            fit = fit_calibration(sample, vectors, embedder, FALSE_HITS)
            if summarize_fit(sample, fit, FALSE_HITS, embedder.name).verdict == "pass":
                write_document(file, fit.calibration)
                matcher = QuestionMatcher(calibration=file)
                hits = count_hits(accepted_pairs(matcher.find_best, held_out, vectors), labels)
                passed.append(f"{hits.precision.value:.2f}/{hits.recall.value:.2f}")
        print(f"  {count:,} pairs: {len(passed)} pass, with precision/recall {' '.join(passed)}")


def main(data, cache_folder):
    """Calibrates on Quora's even ids, and prints every figure."""
    default = QuestionMatcher()
    embedder = default.embedder
    even, odd, vectors = load_pairs(data, "qqp", embedder, cache_folder)
    fit = fit_calibration(even, vectors, embedder, FALSE_HITS)
    summary = summarize_fit(even, fit, FALSE_HITS, embedder.name)
    print(summary.sentence, "It states precision", format_estimate(summary.held_out["calibrated"].precision))
    calibration_file = cache_folder / "calibration.json"
    write_document(calibration_file, fit.calibration)
    calibrated = QuestionMatcher(calibration=calibration_file)

    threshold = cosine_threshold(even, vectors)
    matchers = {
        f"cosine >= {threshold:.3f}": cosine_matcher(threshold),
        "default": default.find_best,
        "calibrated": calibrated.find_best,
        "default, loose": partial(default.find_best, loose=True),
        "calibrated, loose": partial(calibrated.find_best, loose=True),
    }
    print_pair_results("Quora", matchers, odd, vectors)
    _, paws_pairs, paws_vectors = load_pairs(data, "paws", embedder, cache_folder)
    print_pair_results("PAWS", matchers, paws_pairs, paws_vectors)
    groups = DuplicateGroups(vectors, even + odd)
    print_full_cache_results(matchers, odd, groups, vectors, cache_folder / "unlabelled.json")
    print_small_calibrations(even, odd[:4000], vectors, embedder, cache_folder / "smaller.json")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(sys.argv[2] if sys.argv[2:] else scratch))
