"""Renders the report's Jinja templates."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from jinja2 import Environment, PackageLoader, StrictUndefined

from sprompts.core.printable import escape_unprintable
from sprompts.evaluation.datasets.dataset import Dataset
from sprompts.evaluation.report import formatting, plots
from sprompts.evaluation.report.ranking import is_servable, rank_methods
from sprompts.evaluation.report.thumbnails import create_thumbnails
from sprompts.evaluation.results import MethodMetrics

MAX_GALLERY_IMAGES = 12

_ENVIRONMENT = Environment(
    loader=PackageLoader("sprompts.evaluation.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= formatting.FILTERS | {"mean": fmean}
_ENVIRONMENT.tests["servable"] = is_servable
_ENVIRONMENT.globals |= {"plots": plots, "MAX_GALLERY_IMAGES": MAX_GALLERY_IMAGES}


def render_report(dataset: Dataset, results: Sequence[MethodMetrics]) -> str:
    """Return the HTML page, which the caller must save as UTF-8.

    `results` must not be empty, and all its methods must have been tested on the same domains.
    """
    ranking = rank_methods(results)
    domains = (*dataset.learned, *dataset.unseen)
    classes = {file.label for domain in domains for file in (*domain.train, *domain.test)}
    # Markers are assigned once, so that a domain or a class has the same marker in every method's plot.
    marked_domains = [metrics.domain for metrics in results[0].domains][: plots.MAX_MARKERS]
    label_counts = Counter(point.label for result in results for point in result.embedding)
    marked_classes = sorted(label for label, _ in label_counts.most_common(plots.MAX_MARKERS))
    style = _ENVIRONMENT.get_template("style.css").render()
    page = _ENVIRONMENT.get_template("page.html").render(
        dataset=dataset,
        ranking=ranking,
        results=ranking.ranked,
        class_count=len(classes),
        marked_domains=marked_domains,
        marked_classes=marked_classes,
        thumbnails=create_thumbnails(_collect_gallery_paths(results)),
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )
    return "\n".join(map(escape_unprintable, page.split("\n")))


def _collect_gallery_paths(results: Sequence[MethodMetrics]) -> set[str]:
    paths: set[str] = set()
    for result in results:
        for gallery in (result.misrouted_but_correct, result.routed_but_incorrect):
            if gallery:
                paths.update(example.path for example in gallery.examples[:MAX_GALLERY_IMAGES])
    return paths
