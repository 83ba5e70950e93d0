"""Fixtures that run CLI commands in the test process."""

import json
from typing import NamedTuple

import pytest

from sprompts.cli.main import run_command
from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry
from sprompts.storage.sessions import revisions


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    def parse_json(self):
        """Assert that the command succeeded, and return its JSON output."""
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    def parse_json_lines(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    def get_error_line(self):
        """Assert that the command failed without a traceback, and return its last line on stderr."""
        assert self.exit_code != 0
        assert "Traceback" not in self.stderr
        last_line = self.stderr.splitlines()[-1]
        assert last_line.startswith("Error: ")
        return last_line


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """A function that runs a command, with `tmp_path` as the working directory and a home inside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPROMPTS_HOME", str(tmp_path / "home"))

    def invoke_command(*arguments):
        capsys.readouterr()
        exit_code = run_command([str(argument) for argument in arguments])
        return CommandResult(exit_code, *capsys.readouterr())

    return invoke_command


@pytest.fixture
def registry(cli):
    """The registry that `cli` uses."""
    with Registry(Settings().get_registry_url()) as registry:
        yield registry


@pytest.fixture
def activate_session(registry):
    """A function that activates a session without tensors, for commands that load no model."""
    identity = ModelIdentity(method="one-pass", backbone="b", weights_digest="0")

    def activate_stub_session(domain, parent_id=None):
        session = Session(domain, ("ok", "bad"), 40, SessionDetails(40), b"")
        with registry.write() as db:
            return revisions.activate_session(db, session, identity, parent_id=parent_id)

    return activate_stub_session


@pytest.fixture
def write_class_directory(tmp_path, make_samples):
    """A function that writes samples as `<name>/<class>/<index>.png` and returns their relative paths."""

    def write_samples(name, domain_index, **options):
        relative_paths = []
        for index, (image, label, _) in enumerate(make_samples(domain_index, **options)):
            relative_path = f"{name}/{label}/{index}.png"
            (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / relative_path).write_bytes(image)
            relative_paths.append(relative_path)
        return relative_paths

    return write_samples
