"""`learn` with a rejected or held session, and `sessions approve`."""

import json

import pytest


@pytest.fixture
def run_learn(cli, tiny_clip):
    def run_learn_command(directory, *flags):
        return cli("learn", directory, "--domain", "day", "--backbone", tiny_clip, *flags)

    return run_learn_command


def test_rejection_fails_the_command_and_approval_overrides_it(cli, run_learn, write_class_directory):
    image_path = write_class_directory("good", 0)[0]
    write_class_directory("swapped", 0, per_class=30, classes=("b", "a"), seed=1)
    assert run_learn("good").exit_code == 0
    result = run_learn("swapped", "--json")
    assert "Session 2 (day) is rejected: its labels contradict" in result.get_error_line()
    assert json.loads(result.stdout)["status"] == "rejected"
    sessions = cli("sessions", "list", "--json").parse_json()
    assert [session["status"] for session in sessions] == ["active", "rejected"]
    assert "balanced_accuracy_in_service: 0\n" in cli("sessions", "show", 2).stdout
    assert "sessions approve" in cli("sessions", "restore", 2).get_error_line()
    assert cli("predict", image_path, "--json").parse_json()["session"] == 1

    assert "replacing session 1" in cli("sessions", "approve", 2, "--reason", "relabeled").stdout
    assert cli("predict", image_path, "--json").parse_json()["session"] == 2
    _, rejection, approval = cli("sessions", "history", "--json").parse_json()
    assert "contradict" in rejection["reason"]
    assert (approval["reason"], approval["actor"]) == ("relabeled", rejection["actor"])
    assert "no session 9" in cli("sessions", "approve", 9).get_error_line()


def test_manual_activation_holds_a_session_that_passes_the_gate(cli, run_learn, write_class_directory):
    write_class_directory("good", 0)
    assert run_learn("good", "--activation", "manual", "--json").parse_json()["status"] == "held"
    assert cli("sessions", "approve", 1, "--json").parse_json()["in_service"] == [1]
