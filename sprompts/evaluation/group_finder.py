"""Finds the related images of a domain with a model, and caches the result in the workspace.

Importing this module imports no torch, because a dataset with given splits needs no model to load.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from sprompts.core.options import Options
from sprompts.core.progress import ProgressCallback
from sprompts.data.labeled_files import FileSamples, LabeledFile
from sprompts.data.screening import check_files
from sprompts.evaluation.cache.fingerprints import fingerprint_backbone_source, fingerprint_labeled_files

if TYPE_CHECKING:
    from sprompts.evaluation.cache.workspace import TensorDict, Workspace
    from sprompts.model import Model


class GroupFinder:
    """Uses only the backbone and the device of `options`, so that no other setting changes a split."""

    def __init__(
        self, options: Options, get_workspace: Callable[[], "Workspace"], progress: ProgressCallback
    ) -> None:
        self._options = Options(backbone=options.backbone, device=options.device, precision="fp32")
        self._get_workspace = get_workspace
        self._progress = progress

    def find_groups(self, files: Sequence[LabeledFile]) -> list[int]:
        """Return a group number for each of `files`. A file that cannot be decoded is alone in its group."""
        backbone_fingerprint = fingerprint_backbone_source(self._options.backbone_name)
        key = ["groups", backbone_fingerprint, fingerprint_labeled_files(files)]
        stage = self._get_workspace().load_or_compute(key, partial(self._compute_stage, files))
        return stage["groups"].tolist()

    @cached_property
    def _model(self) -> "Model":
        from sprompts.model import Model

        return Model(self._options, scratch=self._get_workspace().directory)

    def _compute_stage(self, files: Sequence[LabeledFile]) -> "TensorDict":
        import torch

        self._progress("Finding related images", 0)
        valid_indices = [index for index, error in enumerate(check_files(files)) if error is None]
        groups = -1 - torch.arange(len(files))
        if valid_indices:
            samples = FileSamples([files[index] for index in valid_indices])
            groups[valid_indices] = torch.tensor(self._model.find_groups(samples))
        return {"groups": groups}
