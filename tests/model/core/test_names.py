"""Normalization and comparison of names."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.core.names import get_name_key, normalize_name
from sprompts.errors import InvalidNameError


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Cat", " cat\t"),
        ("Café", "CAFE\u0301"),
        ("Straße", "STRASSE"),
        ("ΟΔΟΣ", "οδος"),
        ("night", "\ufeffnight\u00a0"),
    ],
)
def test_spellings_of_one_name_have_equal_keys(first, second):
    assert get_name_key(first) == get_name_key(second)


@pytest.mark.parametrize(("first", "second"), [("cafe", "café"), ("m2", "m²"), ("7", "07"), ("a b", "ab")])
def test_different_names_have_different_keys(first, second):
    assert get_name_key(first) != get_name_key(second)


@pytest.mark.parametrize(
    "name", ["0", "Night Shift", "猫", "[bold]x", "../up", 'a "b"', "👩\u200d🎨", "x" * 500]
)
def test_normalization_preserves_the_spelling(name):
    assert normalize_name(f" {name}\n") == name


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "empty"),
        (" \u200b ", "empty"),
        ("a\0b", "U\\+0000"),
        ("a\nb", "U\\+000A"),
        ("\x1b[2J", "U\\+001B"),
        ("a\udc80", "U\\+DC80"),
        ("x" * 501, "limit is 500"),
    ],
)
def test_invalid_name_raises_a_printable_error(text, expected_error):
    with pytest.raises(InvalidNameError, match=expected_error) as error_info:
        normalize_name(text)
    assert str(error_info.value).isprintable()


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(st.characters(categories=["L", "M", "N", "P", "S", "Zs"])).map("a{}".format))
def test_key_is_invariant_under_normalization(text):
    normalized = normalize_name(text)
    assert normalize_name(normalized) == normalized
    for spelling in (normalized, get_name_key(text), unicodedata.normalize("NFD", text)):
        assert get_name_key(spelling) == get_name_key(text)
