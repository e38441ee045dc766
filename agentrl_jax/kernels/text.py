"""Grouping keys and features from observation text, on the host."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np


def similar(texts: Sequence[str], tasks: np.ndarray, order: np.ndarray, threshold: float) -> np.ndarray:
    """GiGPO's similarity keys (arXiv 2505.10978): the row that founded each row's cluster.

    Rows are scanned in `order`. Each joins its task's oldest cluster whose founding text it matches with
    `SequenceMatcher(None, text, founder).ratio() >= threshold`, or else founds one.

    >>> similar(["a red door", "a red door.", "a cave"], np.zeros(3, int), np.arange(3), 0.9).tolist()
    [0, 0, 2]
    """
    if not 0 < threshold < 1:
        raise ValueError(f"similarity must lie strictly between 0 and 1, not {threshold}")
    clusters: dict[int, dict[int, SequenceMatcher]] = {}
    known: dict[tuple[int, str], int] = {}
    ids = np.zeros(len(texts), np.int32)

    def matches(matcher: SequenceMatcher, text: str) -> bool:
        matcher.set_seq1(text)  # the first two ratios are cheap upper bounds of the last
        return all(ratio() >= threshold for ratio in (matcher.real_quick_ratio, matcher.quick_ratio, matcher.ratio))

    for row in order:
        task, text = key = tasks[row], texts[row]
        if key not in known:
            founders = clusters.setdefault(task, {})
            known[key] = next((founder for founder, matcher in founders.items() if matches(matcher, text)), row)
            if known[key] == row:
                founders[row] = SequenceMatcher(None, "", text)
        ids[row] = known[key]
    return ids


def tfidf(texts: Sequence[str], *, max_terms: int = 1024) -> np.ndarray:
    """ProxMO's features (arXiv 2602.19225): `count * (ln((1 + N) / (1 + df)) + 1)`, each row of unit length.

    Terms are runs of two or more word characters, in lower case. The columns are the `max_terms` most frequent,
    in alphabetical order.

    >>> tfidf(["Cabinet 1", "cabinet 2", "?"]).tolist()
    [[1.0], [1.0], [0.0]]
    """
    repeats = Counter(texts)
    bags = {text: Counter(re.findall(r"\w\w+", text.lower())) for text in repeats}
    frequency: Counter[str] = Counter()
    for text, bag in bags.items():
        frequency.update({term: count * repeats[text] for term, count in bag.items()})
    terms = sorted(sorted(frequency, key=lambda term: (-frequency[term], term))[:max_terms])
    column = {term: index for index, term in enumerate(terms)}

    counts = np.zeros((len(bags), len(terms)), np.float32)
    for row, bag in zip(counts, bags.values(), strict=True):
        kept = [term for term in bag if term in column]
        row[[column[term] for term in kept]] = [bag[term] for term in kept]
    documents = np.fromiter(repeats.values(), np.float32) @ (counts > 0)
    counts *= np.log((1 + len(texts)) / (1 + documents)) + 1
    counts /= np.maximum(np.linalg.norm(counts, axis=1, keepdims=True), 1e-12)
    index = {text: row for row, text in enumerate(bags)}
    return counts[[index[text] for text in texts]]
