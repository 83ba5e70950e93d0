"""Loads the weights of a CLIP or SigLIP model through open_clip."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import torch
from huggingface_hub import hf_hub_download
from torch import nn

from sprompts.backbones import timm_loader
from sprompts.backbones.tokenizer import Tokenizer
from sprompts.backbones.weights import (
    Affine,
    BlockWeights,
    Preprocessing,
    TextWeights,
    TowerWeights,
    UnsupportedBackboneError,
    VisionWeights,
)
from sprompts.errors import SpromptsError

DEFAULT_PRETRAINED_TAG = "openai"
CONFIG_FILE_NAME = "open_clip_config.json"


class _Checkpoint(NamedTuple):
    """The arguments of `open_clip.create_model`."""

    model_name: str
    tag: str | None


def is_known_model(name: str) -> bool:
    """Return whether `name` is an open_clip architecture or a directory that contains an open_clip model."""
    return (Path(name) / CONFIG_FILE_NAME).is_file() or _find_architecture(name) is not None


def create_model(name: str) -> tuple[Any, Tokenizer]:
    """Return open_clip's frozen model and a tokenizer for a directory, `ARCHITECTURE` or `ARCHITECTURE:TAG`.

    Raises:
        UnsupportedBackboneError: The encoders cannot run the architecture. Nothing has been downloaded.
    """
    if architecture := _find_architecture(name):
        config = open_clip.get_model_config(architecture)
    else:
        config = json.loads((Path(name) / CONFIG_FILE_NAME).read_bytes())["model_cfg"]
    if cause := _find_unsupported_image_tower(config) or _find_unsupported_text_tower(config["text_cfg"]):
        raise UnsupportedBackboneError(cause)
    model = open_clip.create_model(*_resolve_checkpoint(name), require_pretrained=True)
    tokenizer = _create_tokenizer(config["text_cfg"], model.context_length, None if architecture else name)
    return model.eval().requires_grad_(False), tokenizer


def get_repository(name: str) -> str | None:
    """Return the Hugging Face repository of the weights of `name`, or None if they have another source."""
    model_name, tag = _resolve_checkpoint(name)
    hub_path = "" if tag is None else open_clip.get_pretrained_cfg(model_name, tag).get("hf_hub", "")
    return hub_path.rpartition("/")[0] or None


def get_block_lists(model: Any) -> tuple[nn.ModuleList, nn.ModuleList]:
    """Return the transformer blocks of the image tower and those of the text tower."""
    visual = model.visual
    image_blocks = visual.trunk.blocks if hasattr(visual, "trunk") else visual.transformer.resblocks
    return image_blocks, _get_text_module(model).transformer.resblocks


def extract_weights(model: Any, tokenizer: Tokenizer) -> tuple[VisionWeights, TextWeights]:
    """Return the weights of both towers of an open_clip `model`, without copying its layers."""
    visual = model.visual
    preprocessing = Preprocessing(
        resolution=visual.image_size[0],
        mean=tuple(visual.preprocess_cfg["mean"]),
        std=tuple(visual.preprocess_cfg["std"]),
    )
    if hasattr(visual, "trunk"):
        vision_weights = timm_loader.extract_weights(visual.trunk, preprocessing)
        image_projection = torch.eye(visual.trunk.num_features)
    else:
        vision_weights = VisionWeights(
            tower=_extract_tower(visual.transformer, visual.ln_post),
            patch_embedding=Affine.from_layer(visual.conv1),
            prefix_tokens=visual.class_embedding + visual.positional_embedding[:1],
            position_embeddings=visual.positional_embedding[1:],
            input_norm=Affine.from_layer(visual.ln_pre) if isinstance(visual.ln_pre, nn.LayerNorm) else None,
            preprocessing=preprocessing,
        )
        image_projection = visual.proj

    text = _get_text_module(model)
    if isinstance(text.text_projection, nn.Linear):
        text_projection = Affine.from_layer(text.text_projection)
    else:
        text_projection = Affine(text.text_projection.T, torch.zeros(text.text_projection.shape[1]))
    # SigLIP's logit bias is the same for every class, so it does not affect a softmax.
    text_weights = TextWeights(
        tower=_extract_tower(text.transformer, text.ln_final),
        token_embeddings=text.token_embedding.weight,
        position_embeddings=text.positional_embedding,
        text_projection=text_projection,
        image_projection=image_projection,
        logit_scale=float(model.logit_scale.exp()),
        tokenize=tokenizer,
        is_causal=text.attn_mask is not None,
    )
    return vision_weights, text_weights


def _get_text_module(model: Any) -> Any:
    return getattr(model, "text", model)  # The class `CLIP` holds the layers of its text tower itself.


def _find_unsupported_image_tower(config: dict[str, Any]) -> str | None:
    vision_config = config.get("vision_cfg")
    if vision_config is None:
        return "it has no image tower"
    if "multimodal_cfg" in config or "genlip_cfg" in config:
        return "it is a captioning model"
    if timm_name := vision_config.get("timm_model_name"):
        pool = vision_config.get("timm_pool")
        arguments = {"global_pool": pool} if pool in ("token", "map") else {}
        timm_loader.check_architecture(timm_name, **vision_config.get("timm_model_kwargs") or {}, **arguments)
        if not arguments or vision_config.get("timm_proj") != "none":
            return f"its image tower has timm_pool={pool!r} and timm_proj={vision_config.get('timm_proj')!r}"
    elif isinstance(vision_config.get("layers"), list):
        return "its architecture is ResNet"
    elif vision_config.get("attentional_pool") or vision_config.get("pool_type", "tok") != "tok":
        return "its image tower's output is not a class token"
    return None


def _find_unsupported_text_tower(config: dict[str, Any]) -> str | None:
    if model_name := config.get("hf_model_name"):
        return f"its text tower is {model_name}"
    if config.get("text_arch") == "modern":
        return "its text tower has text_arch='modern'"
    if config.get("tokenizer_type") or (
        config.get("hf_tokenizer_name") and config.get("tokenizer_kwargs", {}).keys() - {"clean"}
    ):
        return "its tokenizer is neither CLIP's nor SigLIP's"
    pool_type = config.get("pool_type", "argmax")
    is_bidirectional = bool(config.get("no_causal_mask"))
    # `eos` equals `argmax` if the end token has the highest id, which the comparison of outputs checks.
    if pool_type not in (("last",) if is_bidirectional else ("argmax", "eos")):
        return f"its text tower has pool_type={pool_type!r} with no_causal_mask={is_bidirectional}"
    if config.get("proj_type") == "none":
        return "its text tower has no projection"
    return None


def _create_tokenizer(text_config: dict[str, Any], context_length: int, directory: str | None) -> Tokenizer:
    """Return the tokenizer of `text_config`, with files from `directory`, or downloaded if that is None."""
    options = text_config.get("tokenizer_kwargs", {})
    repository = text_config.get("hf_tokenizer_name")
    if not repository:
        return Tokenizer(context_length, options)
    config_path, path = (
        Path(directory, file_name) if directory else Path(hf_hub_download(repository, file_name))
        for file_name in ("tokenizer_config.json", "tokenizer.json")
    )
    return Tokenizer(context_length, options, str(path), json.loads(config_path.read_bytes())["pad_token"])


def _find_architecture(name: str) -> str | None:
    """Return open_clip's spelling of the architecture in `name`, ignoring case and reading `/` as `-`."""
    normalized_name = name.partition(":")[0].replace("/", "-").lower()
    return next((model for model in open_clip.list_models() if model.lower() == normalized_name), None)


def _resolve_checkpoint(name: str) -> _Checkpoint:
    """Return the weights that `name` selects, with the variant of the architecture that they need."""
    architecture = _find_architecture(name)
    if architecture is None:
        return _Checkpoint(f"local-dir:{name}", None)
    known_tags = open_clip.list_pretrained_tags_by_model(architecture)
    tag = name.partition(":")[2] or (known_tags[0] if len(known_tags) == 1 else DEFAULT_PRETRAINED_TAG)
    if tag not in known_tags:
        choices = ", ".join(f"{architecture}:{known_tag}" for known_tag in known_tags) or "a directory"
        raise SpromptsError(f"Backbone {architecture} has no weights called {tag!r}; choose from {choices}.")
    # Weights trained with QuickGELU also load into the GELU architecture, where they silently lose accuracy.
    if open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu"):
        return _Checkpoint(f"{architecture.removesuffix('-quickgelu')}-quickgelu", tag)
    return _Checkpoint(architecture, tag)


def _extract_tower(transformer: Any, final_norm: Any) -> TowerWeights:
    blocks = [
        BlockWeights(
            attention_norm=Affine.from_layer(block.ln_1),
            qkv=Affine(block.attn.in_proj_weight, block.attn.in_proj_bias),
            attention_output=_fold_layer_scale(block.attn.out_proj, block.ls_1),
            mlp_norm=Affine.from_layer(block.ln_2),
            mlp_up=Affine.from_layer(block.mlp.c_fc),
            mlp_down=_fold_layer_scale(block.mlp.c_proj, block.ls_2),
        )
        for block in transformer.resblocks
    ]
    first_block = transformer.resblocks[0]
    return TowerWeights(
        blocks=blocks,
        final_norm=Affine.from_layer(final_norm),
        head_count=first_block.attn.num_heads,
        eps=final_norm.eps,
        activation=timm_loader.get_activation(first_block.mlp.gelu),
    )


def _fold_layer_scale(layer: Any, layer_scale: Any) -> Affine:
    """Return the weights of the linear `layer` followed by `layer_scale`, a LayerScale or the identity."""
    weights = Affine.from_layer(layer)
    return weights if isinstance(layer_scale, nn.Identity) else weights.scale_outputs(layer_scale.gamma)
