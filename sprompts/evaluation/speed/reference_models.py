"""The eager PyTorch alternatives that `sprompts bench` compares with, built from the libraries' modules."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones import open_clip_loader
from sprompts.data.decode_pool import DecodePool
from sprompts.evaluation.speed.library_encoder import LibraryEncoder
from sprompts.evaluation.speed.timing import PredictFunction
from sprompts.hardware.openmp import release_openmp_threads
from sprompts.hardware.upload import upload_pixels
from sprompts.methods.two_pass.method import CONTEXT_LENGTH, PROMPT_LENGTH
from sprompts.routing.clustering import CENTROID_COUNT


def create_bare_encoder(encoder: LibraryEncoder, batch_size: int) -> PredictFunction:
    """Return one pass of `encoder`, which is the cost of a linear probe or of zero-shot CLIP."""
    return _create_predict_function(encoder, encoder.tower, batch_size)


class TwoPassModels:
    """Creates predict functions of S-liPrompts that are only meant to be timed.

    Their prompts, centroids and class embeddings are random, which does not change their cost. The `encoder`
    of each function is the image tower of `backbone_name`, on `device`.
    """

    @release_openmp_threads()
    def __init__(
        self, backbone_name: str, device: torch.device, session_count: int, classes: Sequence[str]
    ) -> None:
        clip, tokenizer = open_clip_loader.create_model(backbone_name)
        embedding_width = clip.text_projection.shape[1]
        vit_width = len(clip.visual.class_embedding)
        del clip.visual
        self._text_model = clip.to(device)
        self._token_ids = tokenizer(["X " * CONTEXT_LENGTH + f"{name}." for name in classes]).to(device)
        self._centroids = torch.randn(session_count * CENTROID_COUNT, embedding_width, device=device)
        self._prompts = 0.02 * torch.randn(session_count, PROMPT_LENGTH, vit_width, device=device)
        self._class_embeddings = torch.randn(session_count, len(classes), embedding_width, device=device)

    def create_tuned(self, encoder: LibraryEncoder, batch_size: int) -> PredictFunction:
        """Return S-liPrompts with cached class embeddings."""
        classify_batch = partial(self._run_two_passes, encoder.tower, self._class_embeddings)
        return _create_predict_function(encoder, classify_batch, batch_size)

    def create_published(self, encoder: LibraryEncoder, batch_size: int) -> PredictFunction:
        """Return S-liPrompts as published, which runs the text tower for each session on every batch."""

        def classify_batch(images: Tensor) -> Tensor:
            embeddings = torch.stack([self._text_model.encode_text(self._token_ids) for _ in self._prompts])
            return self._run_two_passes(encoder.tower, embeddings, images)

        return _create_predict_function(encoder, classify_batch, batch_size)

    def _run_two_passes(self, visual: Any, class_embeddings: Tensor, images: Tensor) -> Tensor:
        routing_features = F.normalize(visual(images), dim=-1).float()
        session_ids = torch.cdist(routing_features, self._centroids, p=1).argmin(1) // CENTROID_COUNT
        tokens = visual._embeds(images)
        prompts = visual.ln_pre(self._prompts[session_ids].to(tokens.dtype))
        tokens = torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], dim=1)
        features = F.normalize(visual.ln_post(visual.transformer(tokens)[:, 0]) @ visual.proj, dim=-1)
        return (class_embeddings[session_ids].float() @ features.float()[..., None]).argmax(1)


def _create_predict_function(
    encoder: LibraryEncoder, run_batch: Callable[[Tensor], Tensor], batch_size: int
) -> PredictFunction:
    """Precede `run_batch` with decoding on as many threads as `Model` uses, and with normalization."""
    decode_pool = DecodePool(torch.get_num_threads())
    decode_file = partial(_decode_center_crop, resolution=encoder.resolution)

    @release_openmp_threads()
    @torch.inference_mode()
    def predict_images(files: Sequence[bytes]) -> object:
        outputs = [
            run_batch(encoder.normalize_pixels(upload_pixels(images, encoder.device)))
            for images in decode_pool.prefetch_batches(decode_file, files, batch_size)
        ]
        return torch.cat(outputs).cpu()

    return predict_images


def _decode_center_crop(file: bytes, resolution: int) -> np.ndarray:
    """Decode with Pillow instead of `decode_image`, as the users of open_clip and timm would."""
    return np.asarray(ImageOps.fit(Image.open(io.BytesIO(file)), (resolution, resolution)).convert("RGB"))
