"""The sessions of one resolution as stacked tensors, so that any mix of them runs as one graph."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from sprompts.inference.head import Head
from sprompts.inference.patch_features import compute_patch_features
from sprompts.inference.served_session import ServedSession
from sprompts.routing.router import Routes, StackedCentroids

PADDING_LOGIT = -1e4
"""Finite, because a neighbor's logits may be multiplied by a weight of 0."""
FOREIGN_SHARPNESS = 3.0
"""Multiplies a foreign class's distance from the best own class, so that it dilutes `confidence` less."""
ANOMALY_SHARPNESS = 8.0
"""The log-odds of `anomaly` against the normal class are this times the logarithm of `anomaly_score`."""
MAX_GATHERED_VALUES = 2**18
"""Keeps the gathered rows of a large table in the CPU's cache."""


class HeadRows(NamedTuple):
    """The columns of many heads, as rows. The features that all of them read have their own matrix.

    The rows of wide heads come first. The last row of each tensor is padding.
    """

    leading_weight: Tensor  # [rows + 1, width of the narrowest head]
    trailing_weight: Tensor  # [wide rows + 1, the other features]
    bias: Tensor  # [rows + 1]

    @classmethod
    def from_heads(cls, heads: Sequence[Head], device: torch.device) -> tuple[Self, list[Tensor]]:
        """Return the stacked rows, and the row indices of each of `heads`."""
        widths = [len(head.weight) for head in heads]
        min_width = min(widths)
        order = sorted(range(len(heads)), key=lambda index: -widths[index])
        class_counts = [len(heads[index].bias) for index in order]
        row_indices = dict(zip(order, torch.arange(sum(class_counts)).split(class_counts), strict=True))
        leading_rows = [heads[index].weight[:min_width].T for index in order]
        trailing_rows = [
            heads[index].pad_weight(max(widths))[min_width:].T for index in order if widths[index] > min_width
        ]
        head_rows = cls(
            torch.cat([*leading_rows, torch.zeros(1, min_width)]).to(device),
            torch.cat([*trailing_rows, torch.zeros(1, max(widths) - min_width)]).to(device),
            torch.cat([*(heads[index].bias for index in order), torch.tensor([PADDING_LOGIT])]).to(device),
        )
        return head_rows, [row_indices[index] for index in range(len(heads))]

    def compute_logits(self, features: Tensor, row_indices: Tensor) -> Tensor:
        """Apply the rows at `row_indices` [images, count] to `features` [images, width]."""
        leading_width = self.leading_weight.shape[1]
        logits = self.bias[row_indices] + _multiply_rows(self.leading_weight, features, row_indices)
        if not self.trailing_weight.shape[1]:
            return logits
        trailing_indices = row_indices.clamp_max(len(self.trailing_weight) - 1)
        return logits + _multiply_rows(self.trailing_weight, features[:, leading_width:], trailing_indices)


class SessionTable(NamedTuple):
    """Each tensor has an entry for each of the table's sessions, unless its comment says otherwise.

    An image whose session is not in the table gets a finite but meaningless result.
    """

    entry_indices: Tensor  # [all sessions of the snapshot]: the session's entry, or 0
    ensemble_groups: Tensor  # [all sessions of the snapshot]: sessions with one value add their logits
    prompts: Tensor | None  # zeros for a session that has none
    patch_centroids: Tensor | None  # [sessions, layers, centroids, width]
    patch_member_counts: Tensor | None  # [sessions, layers, centroids]
    novelty_centroids: StackedCentroids | None
    head_rows: HeadRows
    class_rows: Tensor  # [sessions, 2, classes]: the rows for routed images, and for those that name a domain
    foreign_rows: Tensor  # [sessions, classes + foreign classes], or [sessions, 0]
    anomaly_rows: Tensor  # [sessions, 1]
    anomaly_columns: Tensor  # [sessions, 2]: the output columns of the normal class and of `anomaly`

    @classmethod
    def from_sessions(
        cls, sessions: Mapping[int, ServedSession], session_count: int, device: torch.device
    ) -> tuple[Self, dict[int, list[str | None]]]:
        """Stack `sessions`, which are keyed by their index among the snapshot's `session_count` sessions.

        Returns:
            The table, and the label of each column of `compute_log_probabilities` by session index. A padded
            column has None.
        """
        entries = list(sessions.values())
        class_count = max(len(entry.class_names) for entry in entries)
        foreign_count = max(len(entry.foreign_names) for entry in entries)
        heads = {id(head): head for entry in entries for head in entry.list_heads()}
        head_rows, row_indices = HeadRows.from_heads(list(heads.values()), device)
        rows_by_head = dict(zip(heads, row_indices, strict=True))

        def select_rows(head: Head | None, columns: Sequence[int], count: int) -> Tensor:
            rows = torch.full((count,), len(head_rows.bias) - 1)
            if head is not None:
                rows[: len(columns)] = rows_by_head[id(head)][list(columns)]
            return rows

        entry_indices = torch.zeros(session_count, dtype=torch.long)
        ensemble_groups = torch.full((session_count,), -1)
        first_indices: dict[object, int] = {}
        class_rows = []
        foreign_rows = []
        anomaly_rows = []
        anomaly_columns = []
        labels: dict[int, list[str | None]] = {}
        for entry_index, (session_index, entry) in enumerate(sessions.items()):
            entry_indices[session_index] = entry_index
            ensemble_groups[session_index] = first_indices.setdefault(entry.ensemble_key, entry_index)
            both_heads = (entry.routed_head, entry.weights.head)
            class_rows.append(
                torch.stack([select_rows(head, entry.head_columns, class_count) for head in both_heads])
            )
            own_count = len(entry.class_names)
            foreign_columns = range(own_count, own_count + len(entry.foreign_names))
            own_rows = select_rows(entry.foreign_head, range(own_count), class_count)
            rows = torch.cat([own_rows, select_rows(entry.foreign_head, foreign_columns, foreign_count)])
            foreign_rows.append(rows if foreign_count else rows[:0])
            anomaly_rows.append(select_rows(entry.anomaly_head, [0], 1))
            labels[session_index], columns = entry.assign_columns(class_count, foreign_count)
            anomaly_columns.append(columns)

        patch_centroids, patch_member_counts = _stack_patch_centroids(entries, device)
        table = cls(
            entry_indices=entry_indices.to(device),
            ensemble_groups=ensemble_groups.to(device),
            prompts=_stack_prompts(entries, device),
            patch_centroids=patch_centroids,
            patch_member_counts=patch_member_counts,
            novelty_centroids=_stack_novelty_centroids(entries, device),
            head_rows=head_rows,
            class_rows=torch.stack(class_rows).to(device),
            foreign_rows=torch.stack(foreign_rows).to(device),
            anomaly_rows=torch.stack(anomaly_rows).to(device),
            anomaly_columns=torch.tensor(anomaly_columns, device=device),
        )
        return table, labels

    def append_patch_features(self, features: Tensor, patches: Tensor, entries: Tensor) -> Tensor:
        """Return `features` followed by those of `patches`, under the centroids of `entries` [images]."""
        assert self.patch_centroids is not None
        assert self.patch_member_counts is not None
        patch_features = compute_patch_features(
            patches, self.patch_centroids[entries], self.patch_member_counts[entries]
        )
        return torch.cat([features, patch_features], dim=1)

    def compute_novelty_distances(self, novelty_features: Tensor, entries: Tensor) -> Tensor:
        """Return each image's L1 distance to the nearest novelty centroid of its entry, [images]."""
        assert self.novelty_centroids is not None
        centroids, padding = self.novelty_centroids
        distances = torch.cdist(novelty_features[:, None], centroids[entries], p=1)[:, 0]
        return (distances + padding[entries]).amin(1)

    def compute_log_probabilities(
        self, features: Tensor, routes: Routes, is_named: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities [images, columns], and the logarithm of each image's anomaly score.

        An image for which `is_named` is true is classified by its session alone.
        """
        entries = self.entry_indices[routes.session_indices]  # [images, sessions of a route]
        class_rows = self.class_rows[entries, is_named.long()[:, None]]
        row_groups = [
            class_rows.flatten(1),
            self.foreign_rows[entries[:, 0]],
            self.anomaly_rows[entries[:, 0]],
        ]
        all_logits = self.head_rows.compute_logits(features, torch.cat(row_groups, dim=1))
        route_logits, foreign_logits, log_anomaly_scores = all_logits.split(
            [rows.shape[1] for rows in row_groups], 1
        )

        # Logits are averaged because a mean of probabilities would be underconfident.
        groups = self.ensemble_groups[routes.session_indices]
        weights = (routes.weights * (groups == groups[:, :1]))[..., None]
        logits = (weights * route_logits.view_as(class_rows)).sum(1) / weights.sum(1)

        if foreign_logits.shape[1]:
            class_count = logits.shape[1]
            margins = foreign_logits[:, class_count:] - foreign_logits[:, :class_count].amax(1, keepdim=True)
            is_padding = is_named[:, None] | (foreign_logits[:, class_count:] <= PADDING_LOGIT)
            foreign_logits = logits.amax(1, keepdim=True) + FOREIGN_SHARPNESS * margins
            logits = torch.cat([logits, foreign_logits.masked_fill(is_padding, PADDING_LOGIT)], dim=1)
        log_probabilities = F.pad(logits.log_softmax(1), (0, 1), value=PADDING_LOGIT)

        # `anomaly` takes a part of the normal class's probability. Without a normal class, that part is 0.
        columns = self.anomaly_columns[entries[:, 0]]
        normal, anomaly = log_probabilities.gather(1, columns).split(1, dim=1)
        log_odds = ANOMALY_SHARPNESS * log_anomaly_scores
        updated = [
            normal + F.logsigmoid(-log_odds),
            torch.logaddexp(anomaly, normal + F.logsigmoid(log_odds)),
        ]
        return log_probabilities.scatter(1, columns, torch.cat(updated, dim=1)), log_anomaly_scores[:, 0]


def _multiply_rows(weight: Tensor, features: Tensor, row_indices: Tensor) -> Tensor:
    """Return the product of each image's leading `features` with its rows of `weight`, like `row_indices`."""
    features = features[:, : weight.shape[1]]
    image_count, row_count = row_indices.shape
    is_eager_cpu = weight.is_cpu and not torch.compiler.is_compiling()
    # Gathering a row costs as much as multiplying 4 rows with one image, or 32 rows with each of many images.
    if not is_eager_cpu or 4 * min(image_count, 8) * row_count >= len(weight):
        return (features @ weight.T).gather(1, row_indices)
    chunk_size = max(1, MAX_GATHERED_VALUES // (row_count * weight.shape[1]))
    chunks = zip(features.split(chunk_size), row_indices.split(chunk_size), strict=True)
    return torch.cat([F.embedding(indices, weight) @ chunk[..., None] for chunk, indices in chunks])[..., 0]


def _stack_prompts(entries: Sequence[ServedSession], device: torch.device) -> Tensor | None:
    all_prompts = [entry.weights.prompts for entry in entries]
    template = next((prompts for prompts in all_prompts if prompts is not None), None)
    if template is None:
        return None
    zeros = torch.zeros_like(template)
    return torch.stack([zeros if prompts is None else prompts for prompts in all_prompts]).to(device)


def _stack_patch_centroids(
    entries: Sequence[ServedSession], device: torch.device
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the centroids and the member counts. A session without any gets another's, and ignores them."""
    all_centroids = [entry.weights.patch_centroids for entry in entries]
    template = next(filter(None, all_centroids), None)
    if template is None:
        return None, None
    centroids, member_counts = (
        pad_sequence([tensor.transpose(0, 1) for tensor in tensors], batch_first=True).transpose(1, 2)
        for tensors in zip(*(centroids or template for centroids in all_centroids), strict=True)
    )
    return centroids.contiguous().to(device), member_counts.contiguous().to(device)


def _stack_novelty_centroids(
    entries: Sequence[ServedSession], device: torch.device
) -> StackedCentroids | None:
    centroid_sets = [entry.weights.novelty_centroids for entry in entries]
    template = next(filter(None, centroid_sets), None)
    if template is None:
        return None
    centroids = [(centroid_set or template).centroids for centroid_set in centroid_sets]
    return StackedCentroids.from_centroids(centroids, device)
