"""The three benchmarks of the S-Prompts paper, with the hyperparameters from its authors' code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    """The domains and training hyperparameters of one published benchmark."""

    layout: str
    """The name of the layout in which the benchmark is distributed."""
    order: tuple[str, ...]
    """The domains to train on, in training order."""
    unseen: tuple[str, ...]
    """The domains that are only tested."""
    epochs: int
    batch_size: int = 128
    learning_rate: float = 0.01
    mirror: bool = True


PRESETS: dict[str, Preset] = {
    "cddb-hard": Preset(
        layout="cddb",
        order=("gaugan", "biggan", "wild", "whichfaceisreal", "san"),
        unseen=("deepfake", "glow", "stargan_gf"),  # `deepfake` is FaceForensics++.
        epochs=50,
    ),
    "core50": Preset(
        layout="core50",
        order=("s11", "s4", "s2", "s9", "s1", "s6", "s5", "s8"),
        unseen=("s3", "s7", "s10"),
        epochs=20,
    ),
    "domainnet": Preset(
        layout="domainnet",
        order=("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
        unseen=(),
        epochs=30,
    ),
}
