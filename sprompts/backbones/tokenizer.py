"""Converts texts to the token ids of a text tower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokenizer:
    """The configuration of a tokenizer. Its library, which takes seconds to import, loads on first use."""

    context_length: int
    options: dict[str, Any]
    """open_clip's `tokenizer_kwargs`."""
    path: str | None = None
    """A Hugging Face `tokenizer.json`, or None for CLIP's byte-pair encoding."""
    padding_token: str | None = None
    """Set together with `path`."""

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Return token ids [texts, context length]. A text is truncated so that its end token fits."""
        return self._tokenize(list(texts))

    def has_files(self) -> bool:
        """Return whether the file at `path`, if any, still exists."""
        return self.path is None or Path(self.path).is_file()

    @cached_property
    def _tokenize(self) -> Callable[[list[str]], Tensor]:
        from open_clip.tokenizer import SimpleTokenizer, get_clean_fn

        if self.path is None:
            return SimpleTokenizer(context_length=self.context_length, **self.options)

        # open_clip reads this file through `transformers`, which is a much larger dependency.
        import tokenizers

        assert self.padding_token is not None
        tokenizer = tokenizers.Tokenizer.from_file(self.path)
        tokenizer.truncation = tokenizers.Truncation(self.context_length)
        tokenizer.padding = None
        compiled = tokenizer.compile()
        padding_id = compiled.encode(self.padding_token, add_special_tokens=False).ids[0]
        clean_text = get_clean_fn(self.options.get("clean", "whitespace"))

        def tokenize(texts: list[str]) -> Tensor:
            rows = [compiled.encode(clean_text(text)).ids for text in texts]
            return torch.tensor([[*row, *[padding_id] * (self.context_length - len(row))] for row in rows])

        return tokenize
