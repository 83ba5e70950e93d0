"""Unusual and invalid files must give the same results through Kafka and through the offline commands."""

import uuid
from pathlib import Path

import pytest

from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings

LONG_TEXT = "very " * 90
"""Longer than CLIP's context of 77 tokens."""


@pytest.fixture(autouse=True)
def _tiny_model(tiny_clip, monkeypatch):
    monkeypatch.setenv("SPROMPTS_BACKBONE", tiny_clip)
    monkeypatch.setenv("SPROMPTS_DEVICE", "cpu")


@pytest.fixture
def daemon(cli, broker, tmp_path, monkeypatch):
    monkeypatch.setenv("SPROMPTS_BROKERS", broker)
    monkeypatch.setenv("SPROMPTS_TOPIC_PREFIX", uuid.uuid4().hex)
    monkeypatch.setenv("SPROMPTS_HTTP", "off")
    monkeypatch.setenv("SPROMPTS_URI_PREFIXES", str(tmp_path / "day"))
    with Daemon(Settings()):
        yield


def write_file(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return path


@pytest.mark.parametrize(("train_command", "predict_command"), [("learn", "predict"), ("send", "ask")])
def test_unusual_files_are_used_and_invalid_files_are_isolated(
    cli,
    request,
    write_class_directory,
    unusual_images,
    invalid_images,
    phone_photo,
    is_same_prediction,
    train_command,
    predict_command,
):
    if train_command == "send":
        request.getfixturevalue("daemon")
    write_class_directory("day", 0, per_class=16, classes=("Café", "[red]猫 'x'"))
    unusual_paths = []
    plain_paths = []
    for name, (unusual_image, plain_image) in unusual_images.items():
        unusual_paths.append(write_file(f"day/ cafe\u0301/nested/{name}", unusual_image))
        plain_paths.append(write_file(f"plain/{name}", plain_image))
    errors_by_path = {
        write_file(f"day/Café/{name}", data): expected_error
        for name, (data, expected_error) in invalid_images.items()
    }
    for ignored_path in (".DS_Store", "Café/Thumbs.db", "Café/._0.png", "empty/.keep"):
        write_file(f"day/{ignored_path}", b"invalid")
    Path("day/Café/dangling.png").symlink_to("absent")

    train_result = cli(train_command, "day", "--domain", "../Day", "--json")
    assert train_result.parse_json()["samples"] == 32 + len(unusual_paths)
    assert train_result.parse_json()["skipped"] == len(errors_by_path) + 1
    for path, expected_error in {**errors_by_path, "dangling.png": "No such"}.items():
        assert any(path in line and expected_error in line for line in train_result.stderr.splitlines()), path

    photo_path = write_file("photo", phone_photo)
    paths = [*unusual_paths[:4], *errors_by_path, *unusual_paths[4:], photo_path, *plain_paths]
    predict_result = cli(predict_command, *paths, "--json")
    responses = {response["id"]: response for response in predict_result.parse_json_lines()}
    assert "4 of 21 files failed" in predict_result.get_error_line()
    for unusual_path, plain_path in zip(unusual_paths, plain_paths, strict=True):
        assert is_same_prediction(responses[unusual_path], responses[plain_path]), unusual_path
    assert not is_same_prediction(responses[unusual_paths[0]], responses[unusual_paths[3]]), (
        "the comparison must detect even JPEG compression artifacts"
    )
    for path, expected_error in errors_by_path.items():
        assert expected_error in responses[path]["error"]
    assert (responses["photo"]["label"], responses["photo"]["domain"]) == ("[red]猫 'x'", "../Day")
    assert {score["label"] for score in responses["photo"]["top"]} == {"café", "[red]猫 'x'"}


@pytest.mark.usefixtures("daemon")
def test_image_over_the_topic_limit_can_be_sent_by_uri(cli, write_class_directory):
    small_path = write_class_directory("day", 0)[0]
    large_path = write_file("day/a/large #1 100%.png", Path(small_path).read_bytes() + bytes(17 << 20))
    for result in (cli("send", "day", "--domain", "day"), cli("ask", large_path)):
        assert all(
            text in result.get_error_line() for text in (large_path, "16,77", "--uris", "uri_prefixes")
        )
    assert cli("send", "day", "--domain", "day", "--uris", "--json").parse_json()["samples"] == 17
    outside_path = write_file("outside.png", b"x")
    responses = cli("ask", large_path, small_path, outside_path, "--uris", "--json").parse_json_lines()
    assert [response.get("label") for response in responses] == ["a", "a", None]
    assert "not under" in responses[2]["error"]
    assert cli("sessions", "list", "--json").parse_json()[0]["samples"] == 17


def test_class_names_that_differ_only_beyond_the_clip_context(cli, write_class_directory):
    classes = (f"{LONG_TEXT}white", f"{LONG_TEXT}black")
    paths = write_class_directory("day", 0)
    Path("day.csv").write_text("".join(f"{path},{classes[index // 8]}\n" for index, path in enumerate(paths)))
    expected_error = "have the same CLIP tokens"
    assert expected_error in cli("predict", paths[0], "--classes", ",".join(classes)).get_error_line()
    result = cli("learn", "day.csv", "--domain", "day", "--method", "s-liprompts", "--home", "other")
    assert expected_error in result.get_error_line()
    assert cli("predict", paths[0], "--classes", f"white {LONG_TEXT},black {LONG_TEXT}").exit_code == 0
    assert cli("learn", "day.csv", "--domain", LONG_TEXT).exit_code == 0
    predictions = cli("predict", *paths[7:9], "--json").parse_json_lines()
    assert [prediction["label"] for prediction in predictions] == list(classes)


def test_unbounded_file_is_rejected(cli):
    assert "64 MiB" in cli("predict", "/dev/zero", "--classes", "a,b").get_error_line()


@pytest.mark.parametrize("method", ["one-pass", "s-liprompts", "s-iprompts"])
def test_every_method_accepts_files_from_cameras_and_editors(cli, shared_data, unusual_images, method):
    files = [path for path in sorted(shared_data.glob("formats/*/*")) if path.parent.name != "pngsuite"]
    images = [path.read_bytes() for path in files] + [image for image, _ in unusual_images.values()]
    paths = [write_file(f"day/{index % 2}/{index}", image) for index, image in enumerate(images)]
    cli("learn", "day", "--domain", "day", "--method", method, "--epochs", 1)
    cli("sessions", "approve", 1)  # The labels are arbitrary, so the gate rejects the session.
    session = cli("sessions", "show", 1, "--json").parse_json()
    assert session["samples"] == len(paths)
    assert {prediction["session"] for prediction in cli("predict", *paths, "--json").parse_json_lines()} == {
        1
    }
