"""BM25 over a list of texts, with Lucene's constants, stop words and stemming."""

import re
import threading
from collections.abc import Sequence
from typing import Any

# As in Lucene, "3.5", "1,000" and "don't" are one word each.
_WORD = r"\w+(?:(?:(?<=\d)[.,](?=\d)|(?<=[^\W\d])[.:'\u2019](?=[^\W\d]))\w+)*"
_POSSESSIVE = re.compile(r"['\u2019][sS]\b")


class Bm25:
    def __init__(self, texts: Sequence[str]) -> None:
        import bm25s
        import Stemmer

        self._tokenize, self._stemmer, self._lock = bm25s.tokenize, Stemmer.Stemmer("porter"), threading.Lock()
        self._index = bm25s.BM25(k1=0.9, b=0.4)
        self._index.index(self._tokens(texts, ids=True), show_progress=False)

    def _tokens(self, texts: Sequence[str], *, ids: bool) -> Any:
        rules = {"stopwords": "en", "stemmer": self._stemmer, "token_pattern": _WORD}
        with self._lock:  # a stemmer is not thread-safe
            return self._tokenize(
                [_POSSESSIVE.sub("", text) for text in texts], **rules, return_ids=ids, show_progress=False
            )

    def search(self, query: str, count: int) -> list[int]:
        """The best texts' indices. Texts that share no word with the query are left out, and ties keep their order."""
        (words,) = self._tokens([query], ids=False)
        if not words:
            return []
        scores = self._index.get_scores(words)
        found = (scores > 0).nonzero()[0]
        return found[(-scores[found]).argsort(kind="stable")[:count]].tolist()
