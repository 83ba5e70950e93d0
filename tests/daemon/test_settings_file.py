"""Parsing of the settings file."""

import pytest

from sprompts.daemon.settings_file import read_settings_file
from sprompts.errors import SpromptsError


def test_setting_with_both_spellings_is_rejected(tmp_path):
    path = tmp_path / "sprompts.toml"
    path.write_text("quiet-seconds = 1\nquiet_seconds = 2\n")
    with pytest.raises(SpromptsError, match="sets both"):
        read_settings_file(path, ["quiet_seconds"])
