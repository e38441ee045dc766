"""Between text and token ids, so that text from outside never becomes a control token."""

import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from agentrl_models.huggingface import read_stop_ids
from jinja2 import TemplateError

from agentrl_jax.errors import RunError

# A Unicode noncharacter. Text is cut here before it is encoded, so no token can span it.
_CUT = "\ufdd0"


def _finder(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token."""
    alternatives = "|".join(re.escape(token) for token in tokens if len(token) > 1 and not token.isspace())
    return re.compile(f"(?={alternatives or '(?!)'}).", re.DOTALL)


class Codec:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that PyTorch is missing
        from transformers import AutoTokenizer  # takes seconds, which only a sampler should pay

        try:
            self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise RunError(f"cannot load the model's tokenizer: {error}") from error
        if not tokenizer.chat_template or tokenizer.eos_token_id is None:
            raise RunError("the model has no tokenizer with a chat template and an end token; use an instruct model")
        self._backend = tokenizer.backend_tokenizer  # its wrapper takes longer than it does
        self._backend.no_truncation(), self._backend.no_padding()
        self.end_of_turn: int = tokenizer.eos_token_id
        self.stop_ids = frozenset(read_stop_ids(folder) | {self.end_of_turn})
        added = tokenizer.added_tokens_decoder
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        special = [added[index].content for index in self.special_ids]
        markup = [token.content for token in added.values() if token.content in str(tokenizer.chat_template)]
        self._special, self._control = _finder(special), _finder(special + markup)
        self.encode = lru_cache(maxsize=4096)(self._encode)
        self.alone = lru_cache(maxsize=None)(lambda token: self.decode([token]))
        self.render = lru_cache(maxsize=1024)(self._render)

    def escape(self, text: str) -> str:
        """Keep special tokens as text. Markup that a model or a prompt may write, such as `<think>`, stays a token."""
        return self._special.sub(rf"\g<0>{_CUT}", text)

    def escape_all(self, text: str) -> str:
        """Keep the chat template's markup as text too."""
        return self._control.sub(rf"\g<0>{_CUT}", text)

    def _render(self, messages: tuple[tuple[str, str], ...], *, thinking: bool, tools: str = "[]") -> str:
        """The chat of (role, content) messages, up to where the assistant's reply begins. `tools` is JSON."""
        chat = [{"role": role, "content": self.escape(content)} for role, content in messages]
        try:
            return self._tokenizer.apply_chat_template(
                chat,
                tools=json.loads(tools) or None,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=thinking,
            )
        except TemplateError as error:
            raise RunError(f"the model's chat template refused the conversation: {error}") from error

    def _encode(self, text: str) -> np.ndarray:
        pieces = text.encode(errors="replace").decode().split(_CUT)  # the tokenizer refuses lone surrogates
        encoded = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
        return np.concatenate([np.array(piece.ids, np.int32) for piece in encoded])

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's part of `decode(ids)`. A character that takes several tokens goes to the last."""
        pieces = list(map(self.alone, ids))
        if "".join(pieces) == self.decode(ids):
            return pieces
        start = done = 0  # a token's text can depend on those before it
        for index in range(len(ids)):
            before, now = self.decode(ids[start:done]), self.decode(ids[start : index + 1])
            whole = not now.endswith("\ufffd") or index - done > 3 or index == len(ids) - 1
            pieces[index] = now[len(before) :] * whole
            start, done = (done, index + 1) if whole else (start, done)
        return pieces

    def token_span(self, ids: Sequence[int], start: int, end: int) -> tuple[int, int]:
        """The tokens that hold the characters from `start` to `end` of `decode(ids)`."""
        ends = [0, *accumulate(map(len, self.pieces(ids)))]  # how many characters the first tokens spell out in full
        first = bisect_left(ends, ends[bisect_right(ends, start) - 1])
        return first, max(first, min(bisect_left(ends, end), len(ids)))
