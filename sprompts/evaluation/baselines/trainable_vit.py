"""Fine-tunes the image tower by rebuilding the serving `Vit` from trainable tensors."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from sprompts.backbones.vit import Vit
from sprompts.backbones.weights import Affine, BlockWeights, VisionWeights
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.hardware.device import Hardware
from sprompts.training.context import TrainingContext

_PREFIX_TOKENS_NAME = "vit.prefix_tokens"


def create_vit_parameters(
    pretrained: VisionWeights, context: TrainingContext, state: TensorDict
) -> TensorDict:
    """Return trainable copies of the tower's tensors, from `state` if it has them and else `pretrained`."""
    parameters: TensorDict = {}

    def add_parameter(name: str, pretrained_tensor: Tensor) -> Tensor:
        parameters[name] = context.create_parameter(state.get(name, pretrained_tensor))
        return parameters[name]

    _map_weights(pretrained, add_parameter)
    return parameters


def build_vit(pretrained: VisionWeights, state: TensorDict, hardware: Hardware) -> Vit:
    """Return a `Vit` with the architecture of `pretrained` and the tensors of `state`.

    The constructor casts and rescales the tensors. If they require gradients, those operations are part of
    the autograd graph, so the result supports only one backward pass.
    """
    is_training = state[_PREFIX_TOKENS_NAME].requires_grad
    weights = _map_weights(pretrained, lambda name, _: state[name])
    return Vit(weights, replace(hardware, pack_weights=not is_training))


def _map_weights(weights: VisionWeights, transform: Callable[[str, Tensor], Tensor]) -> VisionWeights:
    """Return `weights` with each tensor replaced by `transform(name in a state, tensor)`."""

    def map_layer(name: str, layer: Affine) -> Affine:
        weight = transform(f"vit.{name}.weight", layer.weight)
        bias = transform(f"vit.{name}.bias", layer.bias)
        return Affine(weight, bias)

    blocks = [
        BlockWeights(*(map_layer(f"{index}.{name}", layer) for name, layer in block._asdict().items()))
        for index, block in enumerate(weights.tower.blocks)
    ]
    final_norm = map_layer("final_norm", weights.tower.final_norm)
    return replace(
        weights,
        tower=replace(weights.tower, blocks=blocks, final_norm=final_norm),
        patch_embedding=map_layer("patch_embedding", weights.patch_embedding),
        prefix_tokens=transform(_PREFIX_TOKENS_NAME, weights.prefix_tokens),
        position_embeddings=transform("vit.position_embeddings", weights.position_embeddings),
        input_norm=weights.input_norm and map_layer("input_norm", weights.input_norm),
    )
