"""The report of synthetic metrics, rendered in a real browser."""

import base64
import io
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import sync_playwright

from sprompts.data.labeled_files import DomainFiles, LabeledFile
from sprompts.evaluation.datasets.dataset import Dataset
from sprompts.evaluation.report.page import render_report
from sprompts.evaluation.report.plots import MAX_MARKERS
from sprompts.evaluation.results import (
    AblationMetrics,
    AccuracyGap,
    DomainMetrics,
    EmbeddingPoint,
    Gallery,
    GalleryExample,
    MethodMetrics,
    SessionMetrics,
)

MARKUP = "\"'></title></style></svg><x-mark><img src=x onerror=alert(1)>&amp;{{7*7}}"
DASH = "\N{EN DASH}"
MINUS = "\N{MINUS SIGN}"


def create_dataset(learned=("day", "dusk", "night"), unseen=("fog",)):
    files = [LabeledFile(Path(label), label, label) for label in ("cat", "dog")]
    return Dataset(
        name="pets",
        layout="directories",
        learned=[DomainFiles(name, files, files) for name in learned],
        unseen=[DomainFiles(name, [], files) for name in unseen],
        notes=("A note.",),
    )


def create_metrics(method="one-pass", **overrides):
    """`dusk` has no test images, so the rows and columns of the matrices list different domains."""
    metrics = MethodMetrics(
        method=method,
        backbone="ViT-B-16",
        device="cpu",
        settings={"epochs": 4, "augment": False, "rate": None},
        accuracy=0.85,
        accuracy_interval=(0.82, 0.88),
        accuracy_min=0.8,
        accuracy_max=0.9,
        accuracy_by_seed=[0.84, 0.86],
        precision=0.75,
        precision_min=0.7,
        precision_max=0.79,
        pooled_accuracy=0.867,
        pooled_interval=(0.83, 0.89),
        forgetting=-0.015,
        unseen_accuracy=0.6,
        routing_accuracy=0.97,
        calibration_error=0.04,
        learn_seconds=150,
        images_per_second=12.34,
        gap_to_best=None,
        domains=[
            DomainMetrics("day", False, 2000, 0.9, (0.87, 0.93), 0.79, 0.87, 0.98),
            DomainMetrics("night", False, 100, 0.8, (0.76, 0.84), 0.7, 0.8, 0.95),
            DomainMetrics("fog", True, 50, 0.6, (0.5, 0.69), 0.55, None, None),
        ],
        sessions=[
            SessionMetrics("day", 1500, 100, 1000, 4000, 0.87, 0.4),
            SessionMetrics("dusk", 20, 1.5, 2000, 8000, 0.88, 0.5),
            SessionMetrics("night", 300, 48, 6000, 24000, 0.85, 0.6),
        ],
        accuracy_matrix=[[0.87, 0.3, 0.4], [0.88, 0.35, 0.5], [0.9, 0.8, 0.6]],
        routing_confusion=[[0.98, 0.02, 0], [0.01, 0.04, 0.95], [0.2, 0.5, 0.3]],
        ablations=[AblationMetrics("vote", 0.7, (0.66, 0.74), None, 0.52)],
        embedding=[
            EmbeddingPoint(0, 0, "day", "cat"),
            EmbeddingPoint(1, 2, "day", "dog"),
            EmbeddingPoint(3, 1, "fog", "dog"),
        ],
        misrouted_but_correct=Gallery(0, []),
        routed_but_incorrect=Gallery(0, []),
    )
    return replace(metrics, **overrides)


def create_metrics_with_gap(method, gap, gap_lower_bound, **overrides):
    gap_to_best = AccuracyGap("best", gap, (gap_lower_bound, 2 * gap - gap_lower_bound))
    return create_metrics(method, accuracy=0.85 - gap, gap_to_best=gap_to_best, **overrides)


@pytest.fixture(scope="module")
def browser_page():
    executable = shutil.which("chromium")
    if not executable:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as driver, closing(driver.chromium.launch(executable_path=executable)) as browser:
        yield browser.new_context(offline=True).new_page()


@pytest.fixture
def open_report(browser_page, tmp_path):
    """Saves and opens a report. A console message (such as a CSP violation) or a request fails the test."""
    report_path = tmp_path / "report.html"
    violations = []

    def record_request(request):
        if request.url != report_path.as_uri():
            violations.append(request.url)

    listeners = {"console": lambda message: violations.append(message.text), "request": record_request}
    for event, listener in listeners.items():
        browser_page.on(event, listener)

    def render_and_open(results, dataset=None, width=1280, media="screen"):
        report_path.write_text(render_report(dataset or create_dataset(), results), encoding="utf-8")
        browser_page.set_viewport_size({"width": width, "height": 800})
        browser_page.emulate_media(media=media)
        browser_page.goto(report_path.as_uri())
        return browser_page

    yield render_and_open
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert violations == []


def get_texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def get_rows(page, table_selector):
    """Return the visible text of each row, with ` | ` between cells, excluding the interval plots."""
    script = """rows => rows.map(
        row => [...row.querySelectorAll(':scope > :not(.interval-plot)')].map(cell => cell.innerText)
    )"""
    rows = page.locator(f"{table_selector} tr").evaluate_all(script)
    return [" | ".join(" ".join(cell.split()) for cell in row) for row in rows]


def test_each_metric_is_in_its_cell(open_report):
    ridge = create_metrics_with_gap(
        "ridge", 0.02, -0.01, routing_accuracy=None, routing_confusion=None, ablations=[]
    )
    page = open_report([ridge, create_metrics()])
    assert get_texts(page, "#setup dd") == [
        "6 for training and 2,150 for testing, in 2 classes",
        "directories",
        "1 day 2 dusk 3 night",
        "fog",
        "2",
        "ViT-B-16",
        "cpu",
        "A note.",
    ]
    assert get_rows(page, "#comparison") == [
        "Method | Accuracy % | Gap to best points | Pooled % | Unseen % | Forgetting points | Routing % | "
        "Training total | Serving images/s | Parameters per session | Size per session",
        f"one-pass servable | 85.0 82.0 to 88.0 | best | 86.7 83.0 to 89.0 | 60.0 | {MINUS}1.5 | 97.0 | "
        "2.5 min | 12.3 | 3,000 | 12.0 kB",
        f"ridge | 83.0 82.0 to 88.0 | ≈ 2.0 {MINUS}1.0 to 5.0 | 86.7 83.0 to 89.0 | 60.0 | {MINUS}1.5 | "
        f"{DASH} | 2.5 min | 12.3 | 3,000 | 12.0 kB",
    ]
    assert get_rows(page, ".accuracy")[:2] == [
        "Method | Mean | Min | Max | day | night | fog unseen",
        "one-pass | 85.0 | 80.0 | 90.0 | 90.0 87.0 to 93.0 | 80.0 76.0 to 84.0 | 60.0 50.0 to 69.0",
    ]
    assert get_rows(page, ".precision")[1] == "one-pass | 75.0 | 70.0 | 79.0 | 79.0 | 70.0 | 55.0"
    assert get_rows(page, "#ablations")[1:] == [
        "as evaluated | 85.0 82.0 to 88.0 | 97.0 | 60.0",
        f"vote | 70.0 66.0 to 74.0 | {DASH} | 52.0",
    ]
    assert get_texts(page, "#method-1 .settings li") == ["epochs 4", "augment no", "rate not set"]
    assert get_rows(page, "#method-1 .matrix") == [
        "After session | day | night | fog unseen",
        "1 day | 87.0 | (30.0) | (40.0)",
        "2 dusk | 88.0 | (35.0) | (50.0)",
        "3 night | 90.0 | 80.0 | (60.0)",
    ]
    assert get_rows(page, ".confusion") == [
        "Domain | day | dusk | night",
        "day | 98.0 | 2.0 | 0.0",
        "night | 1.0 | 4.0 | 95.0",
        "fog unseen | 20.0 | 50.0 | 30.0",
    ]
    assert get_texts(page, ".confusion .expected") == ["98.0", "95.0"]
    assert get_rows(page, "#method-1 .sessions")[1] == "1 day | 1,500 | 100 s | 1,000 | 4.0 kB | 87.0 | 40.0"
    assert get_texts(page, "#method-1 .by-domain li") == ["day", "fog"]
    assert get_texts(page, "#method-1 .by-class li") == ["cat", "dog"]
    last_method_anchor = page.locator("#comparison a").last.get_attribute("href")
    assert get_texts(page, f"{last_method_anchor} h2") == ["ridge"]


def test_curve_coordinates_match_axis_ticks(open_report):
    page = open_report([create_metrics()])
    ticks = page.locator(".panels .y-tick").evaluate_all(
        "ticks => ticks.map(tick => [tick.textContent, tick.getAttribute('y')])"
    )
    minimum, bottom_y = map(float, ticks[0])
    maximum, top_y = map(float, ticks[-1])
    for series, expected in {"seen": [87, 88, 85], "unseen": [40, 50, 60]}.items():
        points = page.locator(f".curve.{series} polyline").get_attribute("points").split()
        ys = [float(point.split(",")[1]) for point in points]
        values = [minimum + (maximum - minimum) * (y - bottom_y) / (top_y - bottom_y) for y in ys]
        assert values == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("results", "expected_significance", "expected_recommendation"),
    [
        ([create_metrics("ridge")], "No other method", "No method that the daemon can serve"),
        (
            [create_metrics_with_gap("ewc", 0.1, 0.05), create_metrics()],
            "Every other method is significantly less accurate",
            "can serve one-pass, which",
        ),
        (
            [
                create_metrics_with_gap("one-pass", 0.2, 0.1),
                create_metrics_with_gap("s-iprompts", 0.1, 0.001),
                create_metrics("dytox:exemplars=100"),
            ],
            "Every other method is significantly less accurate",
            "cannot serve it. The most accurate method that it can serve is s-iprompts, 10.0 points lower",
        ),
        (
            [
                create_metrics_with_gap("one-pass:speed=fastest", 0.01, -0.02, images_per_second=99),
                create_metrics("s-liprompts"),
            ],
            "The gap to one-pass:speed=fastest is not statistically significant",
            "The fastest of them is one-pass:speed=fastest, at 99 images",
        ),
        (
            [
                create_metrics_with_gap("one-pass", 0, 0),
                create_metrics_with_gap("s-iprompts", 0.1, 0.05, images_per_second=99),
                create_metrics("l2p"),
            ],
            "The gap to one-pass is not statistically significant",
            "Of these, the daemon can serve one-pass, which",
        ),
    ],
)
def test_summary_follows_paired_gaps(open_report, results, expected_significance, expected_recommendation):
    page = open_report(results)
    assert get_texts(page, ".lead bdi") == [results[-1].method]
    assert expected_significance in get_texts(page, "#significance")[0]
    assert expected_recommendation in get_texts(page, "#recommendation")[0]


def test_report_with_only_unseen_test_domains(open_report):
    defaults = create_metrics()
    result = create_metrics(
        forgetting=None,
        routing_accuracy=None,
        domains=defaults.domains[2:],
        sessions=[replace(defaults.sessions[0], seen_accuracy=None)],
        accuracy_matrix=[[0.4]],
        routing_confusion=[[1.0]],
        embedding=[],
        misrouted_but_correct=None,
    )
    page = open_report([result], create_dataset(["day"]))
    assert "the mean over the unseen domains" in get_texts(page, "#summary")[0]
    assert f"89.0 | {DASH} | {DASH} | 2.5 min" in get_rows(page, "#comparison")[1]
    assert get_texts(page, "#curves .legend li") == ["Unseen domains"]
    assert get_texts(page, ".gallery") == [
        "Routed correctly but misclassified no test image with the first seed"
    ]
    assert "None" not in page.content()


def test_thumbnails_apply_orientation_strip_metadata_and_tolerate_missing_files(open_report, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private"})
    Image.new("RGB", (800, 400), "red").save(tmp_path / "a.jpg", exif=exif, comment="private", xmp=b"private")
    (tmp_path / "damaged.png").write_text("no image")
    examples = [
        GalleryExample(str(tmp_path / name), "day", "cat", "dog", "day")
        for name in ("missing.png", "a.jpg", "damaged.png")
    ]
    page = open_report([create_metrics(routed_but_incorrect=Gallery(40, examples))])
    assert page.locator("img").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [72, 144]
    jpeg = base64.b64decode(page.locator("img").get_attribute("src").partition(",")[2])
    assert b"private" not in jpeg
    assert Image.open(io.BytesIO(jpeg)).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=5)
    assert page.locator(".missing-image").count() == 2
    expected_title = "Routed correctly but misclassified 3 of 40 test images with the first seed"
    assert get_texts(page, ".gallery h3")[1] == expected_title
    assert get_texts(page, ".gallery figcaption")[1] == "label cat predicted dog domain day"


def test_markup_and_control_characters_in_names_are_escaped(open_report, tmp_path):
    name = MARKUP + "\udcff\u202e\x00"
    expected_text = MARKUP + r"\udcff\u202e\x00"
    image_path = tmp_path / '"><x-mark>.png'
    Image.new("RGB", (8, 8)).save(image_path)
    defaults = create_metrics()
    examples = [
        GalleryExample(path, name, name, name + "2", name + "2") for path in (str(image_path), name[:-1])
    ]
    result = create_metrics(
        f"one-pass:{name}",
        backbone=name,
        device=name,
        settings={name: name},
        domains=[replace(domain, domain=name) for domain in defaults.domains],
        sessions=[replace(session, domain=name) for session in defaults.sessions],
        ablations=[replace(defaults.ablations[0], name=name)],
        embedding=[EmbeddingPoint(0, 0, name, name)],
        misrouted_but_correct=Gallery(2, examples),
    )
    dataset = replace(create_dataset([name], [name]), name=name, layout=name, notes=(name,))
    page = open_report([result, create_metrics_with_gap(f"s-iprompts:{name}", 0, 0)], dataset)
    assert page.locator("x-mark, script, [onerror], bdi *").count() == 0
    assert page.title() == f"{expected_text}: sprompts evaluation"
    assert get_texts(page, "#setup dd p") == get_texts(page, "#method-1 .by-class li") == [expected_text]
    assert page.locator("img").evaluate("image => [image.alt, image.title]") == [
        expected_text,
        str(image_path),
    ]


def test_content_security_policy_blocks_scripts_and_allows_the_stylesheet(browser_page):
    report = render_report(create_dataset(), [create_metrics()])
    browser_page.goto("about:blank")
    browser_page.set_content(report + "<script>document.title = 'ran'</script>")
    assert browser_page.title() == "pets: sprompts evaluation"
    assert browser_page.evaluate("getComputedStyle(document.querySelector('.scroll')).overflowX") == "auto"


# In landscape, the printable width is 1,047 px on A4 paper and 980 px on US Letter.
@pytest.mark.parametrize(("width", "media"), [(360, "screen"), (980, "print")])
def test_many_long_names_do_not_overflow_the_page(open_report, width, media):
    suffix = "long" * 50
    names = [f"{index}{suffix}" for index in range(12)]
    defaults = create_metrics()
    result = create_metrics(
        names[0],
        backbone=names[0],
        domains=[replace(defaults.domains[0], domain=name) for name in names],
        sessions=[replace(defaults.sessions[0], domain=name) for name in names],
        accuracy_matrix=[[1.0] * 12] * 12,
        routing_confusion=[[1 / 12] * 12] * 12,
        embedding=[
            EmbeddingPoint(index, index % 17, names[index % 12], f"{index % 345}{suffix}")
            for index in range(600)
        ],
    )
    page = open_report([result], create_dataset(names, []), width, media)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert get_texts(page, ".by-class li")[MAX_MARKERS:] == ["all others"]
    svg_paths = page.locator(".by-class > div > svg path").evaluate_all(
        "paths => paths.map(path => path.getAttribute('d'))"
    )
    assert "".join(svg_paths).count("M") == 600
