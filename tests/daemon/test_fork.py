"""`Model` and `Client` in a child that was forked after its parent had used them."""

import os
import subprocess
import sys
from pathlib import Path

# A new interpreter, because forking pytest would copy the locks of other tests' threads. The child leaves
# through `sys.exit`, so that its exit handlers and finalizers run on the objects that it inherited.
RUN_IN_CHILD = """
import os, signal, sys

def run_in_child(function):
    if (process_id := os.fork()) == 0:
        signal.alarm(60)
        function()
        sys.exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == 0

def get_error(function):
    try:
        function()
    except SpromptsError as error:
        return str(error)
    return "no error"
"""

MODEL_SCRIPT = """
import torch
from fixtures.tiny_backbones import generate_samples
from sprompts import Model, SpromptsError

torch.set_num_threads(2)
model = Model(backbone=sys.argv[1], device="cpu", precision="fp32", epochs=0)
model.learn("day", generate_samples(0))
images = [sample.image for sample in generate_samples(0, 16, seed=1)]
expected = model.predict(images)
torch.ones(1 << 20).exp()  # The caller's own torch code leaves OpenMP workers running.

def use_model():
    assert model.predict(images) == expected
    model.learn("night", generate_samples(1))
    assert model.predict(generate_samples(1, seed=1)[0].image).domain == "night"
    model.device = torch.device("cuda:0")
    assert "spawn" in get_error(lambda: model.predict(images))
    assert "spawn" in get_error(lambda: model.learn("dusk", generate_samples(2)))

run_in_child(use_model)
assert model.predict(images) == expected
"""

CLIENT_SCRIPT = """
from sprompts import Client, SpromptsError
from sprompts.daemon.settings import Settings

image = bytes.fromhex(sys.argv[2])
client = Client(Settings.model_validate_json(sys.argv[1]))
responses = client.predictions(timeout=60)
assert client.ask(image, id="before").domain == "day"

def use_client():
    assert client.ask(image, id="child").domain == "day"
    assert "before a fork" in get_error(lambda: next(responses))
    client.close()

run_in_child(use_client)
assert client.ask(image, id="after").domain == "day"
assert {next(responses).id for _ in range(3)} == {"before", "child", "after"}
client.close()  # `responses` stays open, which must not block the exit.
"""


def run_script(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", RUN_IN_CHILD + script, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr


def test_a_model_predicts_and_learns_in_a_forked_child(tiny_clip):
    run_script(MODEL_SCRIPT, tiny_clip)


def test_a_client_works_in_a_forked_child_and_then_in_its_parent(harness, trained_model):
    with harness.create_daemon(trained_model, ["predict"]):
        settings_json = harness.build_settings().model_dump_json(exclude_unset=True)
        run_script(CLIENT_SCRIPT, settings_json, harness.create_png().hex())
