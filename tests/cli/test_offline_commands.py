"""`learn` and `predict`, which need no broker."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def model_flags(tiny_clip):
    return ["--backbone", tiny_clip, "--device", "cpu"]


def test_learn_predict_and_roll_back(cli, write_class_directory, model_flags):
    day_paths = write_class_directory("day", 0)
    night_paths = write_class_directory("night", 1)
    session = cli("learn", "day", "--domain", " Day", "--json", *model_flags).parse_json()
    assert (session["id"], session["domain"], session["samples"]) == (1, "Day", 16)
    query_paths = [f"./{day_paths[0]}", night_paths[0]]
    initial_predictions = cli("predict", *query_paths, "--json").parse_json_lines()
    assert [prediction["id"] for prediction in initial_predictions] == query_paths

    manifest_rows = "".join(f"{path};{Path(path).parent.name}\n" for path in night_paths)
    Path("night.csv").write_text(f"path;label\n{manifest_rows}")
    assert "Session 2 is active for night" in cli("learn", "night.csv", "--domain", "night").stdout
    predictions = cli("predict", *query_paths, "--json").parse_json_lines()
    assert [prediction["domain"] for prediction in predictions] == ["Day", "night"]
    assert "Day, session 1" in cli("predict", night_paths[0], "--domain", "DAY").stdout
    assert (
        "'dusk' has no active session" in cli("predict", night_paths[0], "--domain", "dusk").get_error_line()
    )

    cli("sessions", "rollback")
    expected = [{**prediction, "revision": 3} for prediction in initial_predictions]
    assert cli("predict", *query_paths, "--json").parse_json_lines() == expected


def test_retrained_domain_inherits_from_its_session_unless_fresh(cli, write_class_directory, model_flags):
    write_class_directory("day", 0)
    results = [
        cli("learn", "day", "--domain", "day", "--json", *model_flags, *flags)
        for flags in ([], [], ["--fresh"])
    ]
    assert [result.parse_json()["parent"] for result in results] == [None, 1, None]
    assert "one-pass" in cli("learn", "day", "--domain", "day", "--method", "s-liprompts").get_error_line()


def test_predict_reports_each_invalid_file_and_classifies_the_others(cli, write_class_directory, model_flags):
    valid_path = write_class_directory("day", 0)[0]
    Path("text.png").write_text("hello")
    paths = ["absent.png", valid_path, "text.png", "day"]
    result = cli("predict", *paths, "--classes", "a,b", "--json", *model_flags)
    absent_response, valid_response, text_response, directory_response = result.parse_json_lines()
    assert "No such file" in absent_response["error"]
    assert (valid_response["id"], valid_response["session"]) == (valid_path, None)
    assert "not a JPEG" in text_response["error"]
    assert "directory" in directory_response["error"]
    assert "3 of 4 files failed" in result.get_error_line()


def test_predict_accepts_file_names_that_are_not_utf8(cli, write_class_directory, model_flags):
    paths = [os.fsdecode(b"caf\xe9.png"), os.fsdecode(b"absent\xe9.png")]
    Path(write_class_directory("day", 0)[0]).rename(paths[0])
    responses = cli("predict", *paths, "--classes", "a,b", "--json", *model_flags).parse_json_lines()
    assert [response["id"] for response in responses] == paths
    assert ["error" in response for response in responses] == [False, True]


def test_learn_activates_nothing_if_too_few_files_are_valid(cli, write_class_directory, model_flags):
    paths = write_class_directory("day", 0)
    command = ("learn", "day", "--domain", "day", *model_flags)
    for path in paths[8:]:
        Path(path).write_text("hello")
    assert "1 class" in cli(*command).get_error_line()
    for path in paths[:8]:
        Path(path).write_text("hello")
    assert "None of the 16 files is valid" in cli(*command).get_error_line()
    assert cli("sessions", "list", "--json").parse_json() == []


def test_single_class_is_rejected_before_the_model_is_loaded(cli, write_class_directory):
    write_class_directory("day", 0, classes=("a",))
    assert "1 class" in cli("learn", "day", "--domain", "day", "--backbone", "absent").get_error_line()
