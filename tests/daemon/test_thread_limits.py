"""The number of decoding threads bounds a daemon's memory, however many cores its machine has."""

import os
import subprocess
import sys


def test_at_most_eight_threads_of_a_role_decode_large_images():
    script = (
        "from sprompts.daemon.ingest.read_ahead import VALIDATION_THREAD_COUNT;"
        "from sprompts.daemon.serving.pipeline import LARGE_IMAGE_THREAD_COUNT;"
        "print(VALIDATION_THREAD_COUNT, LARGE_IMAGE_THREAD_COUNT)"
    )
    environment = {**os.environ, "PYTHON_CPU_COUNT": "64"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).split() == [b"8", b"8"]
