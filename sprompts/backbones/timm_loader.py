"""Loads the weights of a vision transformer through timm."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import AttentionPoolLatent, GELUTanh, Mlp, PatchEmbed, QuickGELU
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from sprompts.backbones.weights import (
    Activation,
    Affine,
    AttentionPoolWeights,
    BlockWeights,
    Preprocessing,
    TowerWeights,
    UnsupportedBackboneError,
    VisionWeights,
)


def is_known_model(name: str) -> bool:
    """Return whether `name` is a timm model or a directory that contains one."""
    return (Path(name) / "config.json").is_file() or timm.is_model(name)


def create_model(name: str) -> Any:
    """Return timm's frozen model, without its classifier, for a model name or a directory.

    Raises:
        UnsupportedBackboneError: `Vit` cannot run the architecture. Nothing has been downloaded.
    """
    model_name = name if timm.is_model(name) else f"local-dir:{name}"
    if model_name != name and "architecture" not in json.loads((Path(name) / "config.json").read_bytes()):
        raise UnsupportedBackboneError("its config.json is not in timm's format")
    check_architecture(model_name)
    return timm.create_model(model_name, pretrained=True, num_classes=0).eval().requires_grad_(False)


def get_repository(model: Any) -> str | None:
    """Return the Hugging Face repository of the weights of `model`, or None if they have another source."""
    return model.pretrained_cfg.get("hf_hub_id") or None


def check_architecture(model_name: str, **model_arguments: Any) -> None:
    """Raise `UnsupportedBackboneError` if timm's `model_name` has a layer that `Vit` lacks.

    The model is built without weights. Rarer variants are detected by comparing outputs after loading.
    """
    with torch.device("meta"):
        model = timm.create_model(model_name, num_classes=0, **model_arguments)
    if cause := _find_unsupported_layer(model):
        raise UnsupportedBackboneError(cause)


def _find_unsupported_layer(model: Any) -> str | None:
    if type(model).__name__.startswith("NaFlex"):
        return "it is a NaFlex model, whose input has a variable shape"
    if getattr(model, "rope", None) is not None:
        return "it has rotary position embeddings"
    if not isinstance(model, VisionTransformer):
        return f"its architecture is {type(model).__name__}"
    if not isinstance(model.patch_embed, PatchEmbed):
        return "it has a convolutional stem"
    block = model.blocks[0]
    if not isinstance(block, Block):
        return f"its blocks are of the type {type(block).__name__}"
    if not isinstance(block.mlp, Mlp):
        return "it has gated MLPs (SwiGLU)"
    if not isinstance(block.norm1, nn.LayerNorm):
        return f"it has {type(block.norm1).__name__} instead of LayerNorm"
    if not isinstance(block.attn.q_norm, nn.Identity):
        return "it normalizes its queries and keys"
    if model.global_pool != "token" and not isinstance(model.attn_pool, AttentionPoolLatent):
        return f"its output has global_pool={model.global_pool!r}, not a class token or attention pooling"
    return None


def extract_weights(model: Any, preprocessing: Preprocessing | None = None) -> VisionWeights:
    """Return the weights of a timm `model`. The default `preprocessing` is that of its configuration."""
    position_embeddings = model.pos_embed[0]
    tokens = [token[0] for token in (model.cls_token, model.reg_token) if token is not None]
    prefix_tokens = torch.cat(tokens) if tokens else position_embeddings[:0]
    if not model.no_embed_class:
        prefix_tokens = prefix_tokens + position_embeddings[: len(prefix_tokens)]
        position_embeddings = position_embeddings[len(prefix_tokens) :]
    first_block = model.blocks[0]
    return VisionWeights(
        tower=TowerWeights(
            blocks=[_extract_block(block) for block in model.blocks],
            final_norm=Affine.from_layer(model.norm),
            head_count=first_block.attn.num_heads,
            eps=model.norm.eps,
            activation=get_activation(first_block.mlp.act),
        ),
        patch_embedding=Affine.from_layer(model.patch_embed.proj),
        prefix_tokens=prefix_tokens,
        position_embeddings=position_embeddings,
        input_norm=Affine.from_layer(model.norm_pre) if isinstance(model.norm_pre, nn.LayerNorm) else None,
        preprocessing=preprocessing or _get_preprocessing(model),
        attention_pool=None if model.attn_pool is None else _extract_attention_pool(model.attn_pool),
    )


def get_activation(layer: nn.Module) -> Activation:
    """Return the activation function that `layer`, a module of torch, timm or open_clip, computes."""
    if type(layer).__name__ == QuickGELU.__name__:  # Each library has its own class of this name.
        return "quick_gelu"
    is_tanh = isinstance(layer, GELUTanh) or getattr(layer, "approximate", None) == "tanh"
    return "gelu_tanh" if is_tanh else "gelu"


def _get_preprocessing(model: Any) -> Preprocessing:
    data_config = timm.data.resolve_model_data_config(model)
    return Preprocessing(
        resolution=model.patch_embed.img_size[0],
        mean=tuple(data_config["mean"]),
        std=tuple(data_config["std"]),
        crop_fraction=data_config["crop_pct"],
    )


def _extract_attention_pool(pool: Any) -> AttentionPoolWeights:
    return AttentionPoolWeights(
        query=pool.q(pool.latent)[0, 0],
        key_value=Affine.from_layer(pool.kv),
        output=Affine.from_layer(pool.proj),
        mlp_norm=Affine.from_layer(pool.norm),
        mlp_up=Affine.from_layer(pool.mlp.fc1),
        mlp_down=Affine.from_layer(pool.mlp.fc2),
        activation=get_activation(pool.mlp.act),
    )


def _extract_block(block: Any) -> BlockWeights:
    """Return the weights of `block`, with each LayerScale folded into the linear layer before it."""
    return BlockWeights(
        attention_norm=Affine.from_layer(block.norm1),
        qkv=Affine.from_layer(block.attn.qkv),
        attention_output=Affine.from_layer(block.attn.proj).scale_outputs(getattr(block.ls1, "gamma", 1.0)),
        mlp_norm=Affine.from_layer(block.norm2),
        mlp_up=Affine.from_layer(block.mlp.fc1),
        mlp_down=Affine.from_layer(block.mlp.fc2).scale_outputs(getattr(block.ls2, "gamma", 1.0)),
    )
