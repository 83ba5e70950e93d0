"""Projects the features of test images to two dimensions with t-SNE."""

import numpy as np

from sprompts.evaluation.evaluation_set import EvaluationSet
from sprompts.evaluation.results import EmbeddingPoint

MAX_PERPLEXITY = 30
MIN_DISTINCT_POINTS = 4


def compute_embedding(evaluation_set: EvaluationSet, features: np.ndarray) -> list[EmbeddingPoint]:
    """Embed `features`, one for each row in `evaluation_set.embedding_mask`, by cosine distance.

    Returns an empty list if fewer than `MIN_DISTINCT_POINTS` of them are distinct.
    """
    from sklearn.manifold import TSNE

    if len(np.unique(features, axis=0)) < MIN_DISTINCT_POINTS:
        return []
    perplexity = min(MAX_PERPLEXITY, (len(features) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, metric="cosine", max_iter=500, random_state=0)
    coordinates = tsne.fit_transform(features).tolist()
    rows = np.flatnonzero(evaluation_set.embedding_mask).tolist()
    return [
        EmbeddingPoint(
            x=round(x, 3),
            y=round(y, 3),
            domain=evaluation_set.get_domain_name(row),
            label=evaluation_set.get_label(row),
        )
        for (x, y), row in zip(coordinates, rows, strict=True)
    ]
