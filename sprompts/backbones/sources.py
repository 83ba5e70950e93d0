"""Resolves a backbone's name, and detects changes to the files that its weights come from."""

import hashlib
from pathlib import Path

from huggingface_hub import constants as hub_constants

PAIR_SEPARATOR = "+"
SHORT_NAMES = {
    "dinov2-small": "vit_small_patch14_reg4_dinov2.lvd142m",
    "dinov2-base": "vit_base_patch14_reg4_dinov2.lvd142m",
    "dinov2-large": "vit_large_patch14_reg4_dinov2.lvd142m",
    "siglip2-base": "ViT-B-16-SigLIP2",
}


def resolve_backbone_name(name: str) -> str:
    """Return the absolute path if `name` is a directory, and otherwise the name that its library uses."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        return str(directory.resolve())
    return SHORT_NAMES.get(name.strip().lower(), name.strip())


def split_backbone_name(name: str) -> list[str]:
    """Return the resolved names in `name`: one, or those for photos and for thumbnails if it is a pair.

    A separator in the path of a directory does not split it.

    >>> split_backbone_name("dinov2-base+ViT-B-16")
    ['vit_base_patch14_reg4_dinov2.lvd142m', 'ViT-B-16']
    """
    parts = name.split(PAIR_SEPARATOR)
    splits = [
        [PAIR_SEPARATOR.join(parts[:index]).strip(), PAIR_SEPARATOR.join(parts[index:]).strip()]
        for index in range(1, len(parts))
    ]
    names = next((names for names in [[name], *splits] if all(map(_is_single_name, names))), [name])
    return [resolve_backbone_name(single_name) for single_name in names]


def _is_single_name(name: str) -> bool:
    return bool(name) and (PAIR_SEPARATOR not in name or Path(name).expanduser().is_dir())


def fingerprint_source(name: str, repository: str | None) -> str | None:
    """Identify the source files of a backbone by their metadata. Return None if there are none.

    Args:
        name: A result of `resolve_backbone_name`.
        repository: Its repository on the Hugging Face Hub, or None for a directory.
    """
    if repository is None:
        paths = list(Path(name).glob("*"))
    else:
        directory = Path(hub_constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
        paths = [*directory.glob("refs/*"), *directory.glob("snapshots/*/*")]
    # The ctime detects an edit that preserves the size and the mtime.
    stats = {str(path): path.stat() for path in sorted(paths) if path.is_file()}
    metadata = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()]
    return hashlib.sha256(repr(metadata).encode()).hexdigest() if metadata else None
