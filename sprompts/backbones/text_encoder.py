"""The text tower of CLIP or SigLIP, which embeds class names in the same space as images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.transformer import Tower
from sprompts.backbones.weights import TextWeights
from sprompts.errors import SpromptsError
from sprompts.hardware.device import Hardware

ZERO_SHOT_TEMPLATES = ("a photo of a {}.", "an image of {}.", "a drawing of a {}.")
CLASS_NAME_BATCH_SIZE = 64
CONTEXT_PLACEHOLDER = "X "
"""Text that reserves one token for a context embedding."""


class TextEncoder(Tower):
    """The frozen text tower, with the projections of both towers into the joint embedding space."""

    token_embeddings: Tensor
    position_embeddings: Tensor
    text_projection: Tensor
    text_projection_bias: Tensor
    image_projection: Tensor

    def __init__(self, weights: TextWeights, hardware: Hardware) -> None:
        super().__init__(weights.tower, hardware, causal=weights.is_causal)
        self.is_causal = weights.is_causal
        self.logit_scale = weights.logit_scale
        self.width = weights.token_embeddings.shape[1]
        self.tokenize = weights.tokenize
        # The embedding tables stay on the CPU. Only the rows in use are copied to the device.
        self.register_buffer("token_embeddings", weights.token_embeddings)
        self.register_buffer("position_embeddings", weights.position_embeddings)
        self.register_buffer("text_projection", weights.text_projection.weight.to(hardware.device))
        self.register_buffer("text_projection_bias", weights.text_projection.bias.to(hardware.device))
        self.register_buffer("image_projection", weights.image_projection.to(hardware.device))
        self._class_embedding_cache: dict[str, Tensor] = {}

    def forward(self, token_ids: Tensor, context: Tensor | None = None) -> Tensor:
        """Return a unit vector for each text, [texts, joint width].

        Args:
            token_ids: [texts, length], on the CPU. In a causal tower, the end token has the highest id.
            context: Embeddings, [context length, width], that replace the first tokens of the text.
        """
        text_count = token_ids.shape[0]
        x = self.token_embeddings[token_ids].to(self.hardware.device)
        if context is not None:
            start = 1 if self.is_causal else 0  # Only CLIP has a start token.
            contexts = context.expand(text_count, -1, -1)
            x = torch.cat([x[:, :start], contexts, x[:, start + len(context) :]], dim=1)
        x = self.hardware.cast_tensor(x + self.position_embeddings[: x.shape[1]].to(x.device))
        for block in self.blocks:
            x = block(x)
        end_tokens = x[torch.arange(text_count), token_ids.argmax(-1)] if self.is_causal else x[:, -1]
        features = self.final_norm(end_tokens).float()
        return F.normalize(F.linear(features, self.text_projection, self.text_projection_bias), dim=-1)

    def encode_texts(self, texts: Sequence[str], context: Tensor | None = None) -> Tensor:
        """Return unit vectors [texts, joint width]. `context` [length, width] precedes each text."""
        context_length = 0 if context is None else len(context)
        # With placeholders, the tokenizer truncates a long text so that the context and the end token fit.
        token_ids = self.tokenize([CONTEXT_PLACEHOLDER * context_length + text for text in texts])
        if self.is_causal:
            # The padding after the last end token cannot affect the result.
            token_ids = token_ids[:, : int(token_ids.argmax(-1).max()) + 1]
        return self(token_ids, context)

    def encode_class_names(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """Return unit vectors [names, joint width], each averaged over the format strings in `templates`."""
        texts = [template.format(name.replace("_", " ")) for name in names for template in templates]
        return F.normalize(self.encode_texts(texts).unflatten(0, (len(names), -1)).mean(1), dim=-1)

    def get_class_embeddings(self, names: Sequence[str]) -> Tensor:
        """Return the zero-shot unit vectors [names, joint width], computing only those not yet cached."""
        uncached_names = [name for name in names if name not in self._class_embedding_cache]
        for start in range(0, len(uncached_names), CLASS_NAME_BATCH_SIZE):
            batch = uncached_names[start : start + CLASS_NAME_BATCH_SIZE]
            # On the host, because training and serving share the cache from different CUDA streams.
            embeddings = self.encode_class_names(batch, ZERO_SHOT_TEMPLATES).cpu()
            self._class_embedding_cache.update(zip(batch, embeddings, strict=True))
        return torch.stack([self._class_embedding_cache[name] for name in names]).to(self.hardware.device)

    def check_distinct_tokens(self, names: Sequence[str], prefix: str = "a photo of a ") -> None:
        """Raise `SpromptsError` if two of `names` have the same tokens when each follows `prefix`.

        A classifier that is built from the names alone could never predict the second of the two.
        """
        names_by_tokens: dict[tuple[int, ...], str] = {}
        rows = self.tokenize([f"{prefix}{name.replace('_', ' ')}." for name in names]).tolist()
        for name, token_ids in zip(names, rows, strict=True):
            first_name = names_by_tokens.setdefault(tuple(token_ids), name)
            if first_name != name:
                max_name_tokens = len(token_ids) - (2 if self.is_causal else 1) - len(prefix.split())
                family = "CLIP" if self.is_causal else "SigLIP"
                ignored = "" if self.is_causal else "punctuation is removed, "
                raise SpromptsError(
                    f"The classes {first_name!r} and {name!r} have the same {family} tokens: {ignored}_ is "
                    f"read as a space, and a name is truncated to its first {max_name_tokens} tokens."
                )

    def project_image_features(self, features: Tensor) -> Tensor:
        """Project the ViT's `features` [images, width] to unit vectors in the joint embedding space."""
        return F.normalize(features @ self.image_projection, dim=-1)
