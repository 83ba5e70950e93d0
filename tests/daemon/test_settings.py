"""The validation of `Settings`, and the precedence of its sources."""

import re
import stat
from pathlib import Path

import pytest

from sprompts.core.identity import ModelIdentity
from sprompts.daemon.settings import Settings
from sprompts.daemon.settings_file import load_settings
from sprompts.errors import SpromptsError


@pytest.fixture
def settings_path(tmp_path, monkeypatch):
    """The default settings file of the working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / "sprompts.toml"


def test_flag_overrides_environment_which_overrides_file(settings_path, monkeypatch):
    settings_path.write_text(
        'topic-prefix = "file"\ndevice = "file"\nbackbone = "file"\nbrokers = ["a:1", "b"]'
    )
    monkeypatch.setenv("SPROMPTS_DEVICE", "environment")
    monkeypatch.setenv("SPROMPTS_BACKBONE", "environment")
    monkeypatch.setenv("SPROMPTS_TOPIC_PREFIX", "")
    settings = load_settings(backbone="flag", device=None)
    assert (settings.topic_prefix, settings.device, settings.backbone) == ("file", "environment", "flag")
    assert settings.brokers == "a:1,b"


def test_only_load_settings_reads_the_file(settings_path):
    settings_path.write_text('topic_prefix = "file"')
    assert load_settings().topic_prefix == "file"
    assert Settings().topic_prefix == "sprompts"


def test_invalid_value_names_the_source_with_the_highest_precedence(settings_path, monkeypatch):
    settings_path.write_text("epochs = -1")
    with pytest.raises(SpromptsError, match=r"epochs is invalid: .*\(set in sprompts\.toml\)"):
        load_settings()
    monkeypatch.setenv("SPROMPTS_EPOCHS", "-2")
    with pytest.raises(SpromptsError, match=r"\(set by SPROMPTS_EPOCHS\)"):
        load_settings()
    with pytest.raises(SpromptsError, match=r"\(set by a flag or keyword argument\)"):
        load_settings(epochs="-3")
    assert load_settings(epochs="3").epochs == 3  # Overridden values are not validated.


def test_file_with_a_byte_order_mark_is_read_and_utf16_is_rejected(settings_path):
    text = 'classes = ["café, noir", 7]\r\n'
    settings_path.write_bytes(text.encode("utf-8-sig"))
    assert load_settings().classes == ("café, noir", "7")
    settings_path.write_bytes(text.encode("utf-16"))
    with pytest.raises(SpromptsError, match="not UTF-8"):
        load_settings()


@pytest.mark.parametrize("text", ["cat, dog,", '["cat", "dog"]'])
def test_classes_are_parsed_from_the_environment(monkeypatch, text):
    monkeypatch.setenv("SPROMPTS_CLASSES", text)
    assert load_settings().classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ('broker = "x:1"', "closest match is 'brokers'"),
        ('method = "two-pass"', "method is invalid.*one-pass"),
        ('http = "9400"', "host:port"),
        ("brokers = []", "brokers is invalid: at least one broker"),
        ('home = "~no such user/x"', "home is invalid: the home directory"),
        ('http_token = "hunter2"', "http_token is invalid: a token must have 16"),
        ('topic_prefix = "a b"', "topic_prefix"),
        ("quiet_seconds = nan", "quiet_seconds"),
        ("database_url = postgresql://u:hunter2@h/d", "not valid TOML"),
        ('database_url = ["hunter2"]', "database_url"),
    ],
)
def test_invalid_file_error_names_the_cause_but_no_secret(settings_path, text, expected_error):
    settings_path.write_text(text)
    with pytest.raises(SpromptsError, match=expected_error) as error_info:
        load_settings()
    assert "hunter2" not in str(error_info.value)


def test_recorded_identity_supplies_only_unset_options(settings_path, monkeypatch):
    identity = ModelIdentity(method="s-iprompts", backbone="recorded", weights_digest="0")
    assert load_settings().build_options(identity).method == "s-iprompts"
    monkeypatch.setenv("SPROMPTS_METHOD", "one-pass")
    options = load_settings().build_options(identity)
    assert (options.method, options.backbone) == ("one-pass", "recorded")
    monkeypatch.delenv("SPROMPTS_METHOD")
    settings_path.write_text('method = "one-pass"')  # The default value counts as set, too.
    assert load_settings().build_options(identity).method == "one-pass"


def test_home_is_private_and_the_database_password_is_hidden(tmp_path):
    tmp_path.chmod(0o755)
    settings = load_settings(home=tmp_path, database_url="postgresql://u:hunter2@h/d")
    assert stat.S_IMODE(settings.ensure_private_home().stat().st_mode) == 0o700
    assert "hunter2" not in f"{settings} {settings.model_dump_json()}"


def test_every_setting_is_described_and_documented():
    document = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", document, re.MULTILINE)) == set(Settings.model_fields)
    assert all(field.description for field in Settings.model_fields.values())
