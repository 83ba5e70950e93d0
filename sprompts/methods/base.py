"""The base class of every method."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone
from sprompts.core.identity import INTERPOLATED_POSITIONS_SUFFIX, ModelIdentity
from sprompts.core.options import Options
from sprompts.data.decode_pool import DecodePool
from sprompts.hardware.device import Hardware
from sprompts.inference.encoder import Encoder
from sprompts.inference.session_weights import SessionLayout
from sprompts.training.context import TrainingContext, TrainingResult


def get_default_batch_size(hardware: Hardware) -> int:
    """Return the number of images in one backbone pass when `Options.batch_size` is None."""
    return 256 if hardware.is_cuda else 8


class Method(Encoder):
    """An algorithm that trains sessions and encodes images with them. It holds no per-session state."""

    def __init__(self, backbone: Backbone, options: Options) -> None:
        super().__init__(backbone)
        self.options = options
        self.batch_size = options.batch_size or get_default_batch_size(self.vit.hardware)
        self._decode_pool = DecodePool(torch.get_num_threads())

    @staticmethod
    def allows_int8(options: Options) -> bool:
        """Return whether the precision `auto` may select int8."""
        return False

    @abstractmethod
    def describe_preprocessing(self) -> str:
        """Return the `preprocessing` of the identity. Registries store this text, so it must not change."""

    @abstractmethod
    def get_session_layout(self) -> SessionLayout:
        """Return the tensor shapes that this method's sessions may have."""

    @abstractmethod
    def compute_routing_features(self, context: TrainingContext) -> Tensor:
        """Return the routing features of all samples, [images, width] on the CPU."""

    @abstractmethod
    def train_session(self, context: TrainingContext) -> TrainingResult:
        """Train one session. After an out-of-memory error, it is called again with a new `context`."""

    def get_identity(self) -> ModelIdentity:
        """Return everything that determines the features. A session is valid only under the same identity."""
        suffix = INTERPOLATED_POSITIONS_SUFFIX if self.vit.interpolates_positions else ""
        return ModelIdentity(
            method=self.options.method,
            backbone=self.backbone.name,
            weights_digest=self.backbone.digest,
            preprocessing=self.describe_preprocessing() + suffix,
        )

    def prefetch_batches[Item, Decoded](
        self, decode: Callable[[Item], Decoded], items: Iterable[Item], batch_size: int | None = None
    ) -> Iterator[list[Decoded]]:
        """Yield `decode(item)` in batches, decoding the next batch on other threads meanwhile."""
        return self._decode_pool.prefetch_batches(decode, items, batch_size or self.batch_size)
