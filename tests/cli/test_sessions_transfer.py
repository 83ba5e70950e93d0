"""`sessions export` and `sessions import`."""

import shutil
from pathlib import Path

import pytest
from fixtures.frozen_backbone import write_backbone

from sprompts import Model

OTHER_HOME = ("--home", "other")


@pytest.fixture
def query_paths(cli, write_class_directory, tiny_clip, monkeypatch):
    """New images of both domains, after sessions 1 (day) and 2 (night) are trained and exported to `all`."""
    monkeypatch.setenv("SPROMPTS_EPOCHS", "0")
    for domain_index, domain in enumerate(["day", "night"]):
        write_class_directory(domain, domain_index)
        cli("learn", domain, "--domain", domain, "--backbone", tiny_clip, "--json").parse_json()
    assert cli("sessions", "export", "all").stdout == "Wrote sessions 1, 2 to all.\n"
    day_paths = write_class_directory("day-queries", 0, per_class=1, seed=1)
    night_paths = write_class_directory("night-queries", 1, per_class=1, seed=1)
    return day_paths + night_paths


def get_statuses_and_parents(cli, *flags):
    sessions = cli("sessions", "list", "--json", *flags).parse_json()
    return [(session["status"], session["parent"]) for session in sessions]


def get_predictions(cli, paths, *flags):
    return cli("predict", *paths, "--json", *flags).parse_json_lines()


def test_imported_sessions_predict_identically_and_can_be_extended(
    cli, query_paths, write_class_directory, database_url
):
    target = ("--database-url", database_url)
    assert cli("sessions", "import", "all", "--reason", "from staging", *target).stdout.splitlines() == [
        "Session 1 (day) is active.",
        "Session 2 (night) is active.",
    ]
    assert get_predictions(cli, query_paths, *target) == get_predictions(cli, query_paths)
    write_class_directory("more", 0, classes="abc", seed=2)
    assert cli("learn", "more", "--domain", "day", "--json", *target).parse_json()["details"]["seen"] == 40
    second_import = cli("sessions", "import", "all", *target)
    assert "Session 1 (day) is already in the registry, and remains replaced." in second_import.stdout
    assert get_statuses_and_parents(cli, *target) == [("replaced", None), ("active", None), ("active", 1)]
    history = cli("sessions", "history", "--json", *target).parse_json()
    assert [(entry["action"], entry["reason"]) for entry in history[:2]] == [("import", "from staging")] * 2
    assert cli("sessions", "history", "--json").parse_json()[-1]["action"] == "export"


def test_deleting_a_session_deletes_its_descendants_from_a_notebook(cli, query_paths, make_samples):
    model = Model.load("all", epochs=0)
    for seed in (3, 4):
        model.learn("night", make_samples(1, seed=seed))
    model.save("notebook")
    results = cli("sessions", "import", "notebook", "--json").parse_json()
    assert [(result["id"], result["imported"], result["replaced"]) for result in results] == [
        (1, False, None),
        (3, True, 2),
    ]
    expected_confidences = [prediction.confidence for prediction in model.predict(query_paths)]
    assert [
        prediction["confidence"] for prediction in get_predictions(cli, query_paths)
    ] == expected_confidences
    assert cli("sessions", "delete", 2, "--json").parse_json()["deleted"] == [2, 3]
    assert {prediction["session"] for prediction in get_predictions(cli, query_paths)} == {1}


@pytest.mark.usefixtures("query_paths")
def test_export_preserves_the_lineage_of_its_sessions(cli, write_class_directory):
    cli("sessions", "import", "all", *OTHER_HOME)
    write_class_directory("more", 1, seed=2)
    cli("learn", "more", "--domain", "night")
    assert "have the same domain" in cli("sessions", "export", "later", 2, 3).get_error_line()
    cli("sessions", "export", "later", 3)
    cli("sessions", "import", "later", *OTHER_HOME)
    assert get_statuses_and_parents(cli, *OTHER_HOME) == [("active", None), ("replaced", None), ("active", 2)]


@pytest.mark.usefixtures("query_paths")
def test_import_from_an_incompatible_model_names_the_mismatch(cli, tiny_clip, make_samples, tmp_path):
    backbone = write_backbone(tmp_path / "another")
    for options, expected_error in [
        ({"backbone": backbone}, f"the backbone {backbone}, and the weights of {tiny_clip} differ"),
        ({"speed": "fastest"}, "the speed fastest, not balanced"),
        ({"method": "s-iprompts"}, "the method s-iprompts, not one-pass"),
    ]:
        model = Model(**{"backbone": tiny_clip, "epochs": 1} | options)
        model.learn("fog", make_samples(2))
        model.save("incompatible", overwrite=True)
        assert expected_error in cli("sessions", "import", "incompatible").get_error_line()
    assert len(get_statuses_and_parents(cli)) == 2
    # An empty registry respects an explicit --backbone, and compares the weights rather than their path.
    import_command = ("sessions", "import", "all", *OTHER_HOME)
    assert "weights of" in cli(*import_command, "--backbone", backbone).get_error_line()
    assert get_statuses_and_parents(cli, *OTHER_HOME) == []
    assert cli(*import_command, "--backbone", shutil.copytree(tiny_clip, "moved")).exit_code == 0


def test_invalid_import_changes_nothing_and_export_requires_overwrite(cli, query_paths):
    truncated_export = Path("all").read_bytes()[:-1]
    Path("partial").write_bytes(truncated_export)
    for path, expected_error in [
        ("partial", "truncated"),
        (query_paths[0], "safetensors"),
        ("day", "not a file"),
        ("x", "exist"),
    ]:
        assert expected_error in cli("sessions", "import", path, *OTHER_HOME).get_error_line()
    assert get_statuses_and_parents(cli, *OTHER_HOME) == []
    assert cli("sessions", "history", "--json", *OTHER_HOME).parse_json() == []
    assert "nothing to write" in cli("sessions", "export", "none", *OTHER_HOME).get_error_line()
    assert "no session 9" in cli("sessions", "export", "none", 9).get_error_line()
    assert "exists already" in cli("sessions", "export", "partial").get_error_line()
    assert Path("partial").read_bytes() == truncated_export
    result = cli("sessions", "export", "partial", 2, "--overwrite", "--json")
    assert result.parse_json() == {"file": "partial", "sessions": [2]}


def test_import_under_manual_activation_serves_only_after_approval(cli, query_paths):
    result = cli("sessions", "import", "all", "--activation", "manual", *OTHER_HOME)
    assert "Session 1 (day) is held; `sprompts sessions approve 1` activates it." in result.stdout
    assert get_statuses_and_parents(cli, *OTHER_HOME) == [("held", None), ("held", None)]
    for session_id in (1, 2):
        assert cli("sessions", "approve", session_id, *OTHER_HOME).exit_code == 0
    assert get_predictions(cli, query_paths, *OTHER_HOME) == get_predictions(cli, query_paths)
