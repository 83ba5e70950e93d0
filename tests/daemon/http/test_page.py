"""The status page, in a real browser."""

import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from sprompts.storage.sessions.deletion import delete_session
from sprompts.storage.sessions.revisions import roll_back_sessions

TOKEN = "0123456789abcdef"
BROWSER_TIMEOUT_MS = 90_000

expect.set_options(timeout=BROWSER_TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with (
        sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=executable_path)) as browser,
    ):
        yield browser


@pytest.fixture
def open_page(browser):
    """Opens the page. The test fails on an exception, a dialog, a policy violation or a foreign request."""
    violations = []
    pages = []

    def record_dialog(dialog):
        violations.append(dialog)
        dialog.dismiss()

    def record_console_message(message):
        if "Failed to load resource" not in message.text:
            violations.append(message.text)

    def open_address(address, **options):
        page = browser.new_page(**options)
        pages.append(page)
        base_url = f"http://{address}/"
        page.on("pageerror", lambda error: violations.append(error))
        page.on("dialog", record_dialog)
        page.on("console", record_console_message)
        page.on("request", lambda request: request.url.startswith(base_url) or violations.append(request.url))
        page.goto(base_url, timeout=BROWSER_TIMEOUT_MS)
        return page

    yield open_address
    for page in pages:
        page.close()
    assert violations == []


def test_page_follows_a_daemon_from_empty_to_serving_to_stopped(harness, stub_model, open_page, markup):
    stub_model.block_training.set()
    with harness.create_daemon(stub_model, http="127.0.0.1:0") as daemon:
        page = open_page(daemon.http_address)
        expect(page.locator("#working")).to_contain_text("No session is active")
        expect(page.locator("#domains")).to_contain_text("No domain has been learned")
        harness.send_batch(markup, 15)
        harness.produce("train", {"domain": markup, "complete": True, "count": 20})
        harness.flush()
        expect(page.locator("#batches")).to_contain_text("15 of 20 samples")
        expect(page.locator("#batches progress")).to_have_attribute("value", "0.75")
        harness.send_batch(markup, 5, first_id=15)
        expect(page.locator("#batches")).to_contain_text("learning 50%")
        stub_model.block_training.clear()
        predictions = harness.request_predictions([harness.create_png()] * 4)
        for prediction, true_label in zip(predictions, "aaab", strict=True):
            harness.produce("feedback", {"id": prediction["id"], "label": true_label})
        harness.flush()
        expect(page.locator("#working strong")).to_have_text("Yes")
        expect(page.locator("#worse")).to_contain_text("Accuracy is 75.0% on the latest 4 predictions")
        expect(page.locator("#changed strong")).to_have_text(f"Session 1 ({markup}) was activated")
        for time_range, rate_unit in (("week", "per hour"), ("hour", "per minute")):
            page.select_option("#time-range", time_range)
            expect(page.locator("#domains .chart").last).to_contain_text(rate_unit)
            expect(page.locator("#domains td.number")).to_have_text(
                ["1", "75.0%", "4", "100%", "\N{EN DASH}"]
            )
        expect(page.locator("#events")).to_contain_text("session activated")
        assert page.locator("main img, main .domain-name *").count() == 0
    expect(page.locator("#working strong")).to_have_text("The daemon does not respond")
    expect(page.locator("main")).to_have_class("stale")


def test_page_shows_200_sessions_of_every_status_with_a_token(
    registry, add_session, start_server, open_page, markup
):
    for index in range(195):
        add_session(f"line {index % 150}", divmod(index, 14))
    roll_back_sessions(registry, reason=markup)
    delete_session(registry, 1)
    for domain in (markup, "__proto__", "w" * 500):
        add_session(domain, (-9, len(domain) % 9))
    add_session("line 1", outcome="rejected", reason=markup)
    add_session("line 2", outcome="held", reason=markup)
    page = open_page(
        start_server(http_token=TOKEN).address,
        http_credentials={"username": "anyone", "password": TOKEN},
        viewport={"width": 400, "height": 800},
    )
    expect(page.locator("#map circle")).to_have_count(3 * 153)
    expected_counts = {
        "active": 153,
        "replaced": 43,
        "deleted": 1,
        "rolled_back": 1,
        "rejected": 1,
        "held": 1,
    }
    icon_counts = {
        status: page.locator(f"#timeline .session-icon.{status}").count() for status in expected_counts
    }
    assert icon_counts == expected_counts
    assert markup in page.locator("#timeline .session-icon.rejected").get_attribute("title")
    assert page.locator("#domains tbody tr").count() == 153
    assert page.locator("main img, main b, header b, #assessments b").count() == 0
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 400
    page.fill("#filter", "<IMG")
    for selector in ("#domains .domain-name", "#timeline .domain-name"):
        expect(page.locator(selector)).to_have_text([markup])
    expect(page.locator("#map g:not(.dimmed)")).to_have_count(1)


def test_page_reports_an_unreadable_registry_and_recovers(registry, add_session, start_server, open_page):
    def rename_table(name, new_name):
        with registry.write() as db:
            db.exec_driver_sql(f"ALTER TABLE {name} RENAME TO {new_name}")

    add_session("day")
    page = open_page(start_server().address)
    expect(page.locator("#domains")).to_contain_text("day")
    rename_table("buffer", "renamed_buffer")
    expect(page.locator("#working strong")).to_have_text("The registry cannot be read")
    expect(page.locator("#updated")).to_contain_text("Out of date")
    rename_table("renamed_buffer", "buffer")
    expect(page.locator("#changed")).to_contain_text("Session 1 (day) was activated")
    expect(page.locator("main")).not_to_have_class("stale")
