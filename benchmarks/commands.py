"""Times the `sprompts` commands as subprocesses, on small and large generated inputs.

    python benchmarks/commands.py [BACKBONE [KIND]...]

Each KIND is a key of INPUT_KINDS. A command that goes through Kafka is timed until the daemon has completed
the work. Every file is classified by the session of `few`, so thumbnails are as expensive as photos there.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.settings import Settings
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.registry import Registry

SPROMPTS_COMMAND = (sys.executable, "-m", "sprompts")


class InputKind(NamedTuple):
    image_count: int
    width: int
    height: int
    extension: str

    def __str__(self) -> str:
        return f"{self.image_count:,} {self.extension} of {self.width}x{self.height}"


INPUT_KINDS = {
    "few": InputKind(20, 640, 480, "jpg"),
    "thumbnails": InputKind(2000, 32, 32, "png"),
    "photos": InputKind(60, 4000, 3000, "jpg"),
    "scans": InputKind(20, 2480, 3508, "png"),
    "phone": InputKind(20, 4032, 3024, "heic"),
}


def write_images(directory: Path, kind: InputKind) -> None:
    """Write two classes of crops from two photographs, with noise added to give realistic file sizes."""
    import numpy as np
    import pillow_heif
    from PIL import Image
    from sklearn.datasets import load_sample_images

    pillow_heif.register_heif_opener()
    rng = np.random.default_rng(0)
    for label, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (directory / label).mkdir(parents=True)
        for index in range(kind.image_count // 2):
            path = directory / label / f"{index}.{kind.extension}"
            if kind.width > 1000 and index > 0:
                # Encoding every large image would take longer than the benchmark. The first one is copied,
                # with a trailing `free` box that decoders skip and that makes each file distinct.
                path.write_bytes(path.with_stem("0").read_bytes() + b"\0\0\0\x0cfree" + index.to_bytes(4))
                continue
            left, top = rng.integers(100, size=2)
            crop = Image.fromarray(photo[top : top + 320, left : left + 500])
            pixels = np.asarray(crop.resize((kind.width, kind.height)))
            noise = rng.integers(-3, 4, (kind.height, kind.width, 1), dtype=np.int16)
            image = Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
            quality = 50 if kind.extension == "heic" else 92
            image.save(path, quality=quality, enc_params={"preset": "ultrafast"})


def time_command(
    row_name: str, *arguments: str | Path, is_complete: Callable[[], bool] = lambda: True
) -> None:
    """Run `sprompts` with `arguments`, wait for `is_complete`, and print the duration as a table row.

    The row's peak memory is that of the command, not of the daemon.
    """
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen([*SPROMPTS_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=stderr)
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        if wait_status:
            stderr.seek(0)
            sys.exit(f"{row_name}: {stderr.read().decode()}")
    while not is_complete():
        time.sleep(0.05)
    elapsed_seconds = time.perf_counter() - start_time
    print(f"| {row_name} | {elapsed_seconds:.1f} | {resource_usage.ru_maxrss // 1024:,} |", flush=True)


@contextlib.contextmanager
def run_daemon() -> Iterator[None]:
    """Run `sprompts serve` during the `with` block, and then print its peak memory and its warnings."""
    command = [*SPROMPTS_COMMAND, "serve", "--http", "off", "--log-format", "json"]
    with tempfile.NamedTemporaryFile("w+") as log_file, subprocess.Popen(command, stderr=log_file) as process:
        try:
            yield
        finally:
            process_status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = int(process_status.split("VmHWM:")[1].split()[0])
            process.terminate()
            print(f"| `serve`, during all of those | | {peak_kib // 1024:,} |")
            for log_record in map(json.loads, Path(log_file.name).read_text().splitlines()):
                if log_record["level"] != "info":
                    print(log_record["message"], file=sys.stderr)


def is_domain_learned(registry: Registry, domain: str) -> bool:
    """Return whether the first batch of `domain` has produced a session. Exit if that batch failed."""
    for batch in list_batches(registry, include_finished=True):
        if batch.domain == domain:
            if batch.status == "failed":
                sys.exit(batch.reason)
            return batch.session_id is not None
    return False


def run_benchmark(directory: Path, kind_names: Sequence[str]) -> None:
    files_by_kind = {}
    for name in dict.fromkeys(["few", *kind_names]):
        # A subprocess writes the images, since a child's peak memory starts from that of its parent.
        subprocess.run([sys.executable, __file__, "--write", directory / name, name], check=True)
        files_by_kind[name] = sorted((directory / name).glob("*/*"))
    single_file = files_by_kind["few"][0]
    export_file = directory / "sessions.safetensors"

    print("| command | seconds | MiB |\n| --- | --- | --- |")
    time_command("`--help`", "--help")
    for name in files_by_kind:
        options = ("--domain", name, "--activation", "manual")
        time_command(f"`learn`, {INPUT_KINDS[name]}", "learn", directory / name, *options)
    time_command("`sessions approve`", "sessions", "approve", "1")
    time_command("`predict`, one file", "predict", single_file)
    for name in kind_names:
        time_command(f"`predict`, {INPUT_KINDS[name]}", "predict", *files_by_kind[name])
    time_command("`sessions export`", "sessions", "export", export_file)
    time_command("`sessions import`", "sessions", "import", export_file, "--home", directory / "import-home")

    with run_local_broker(directory / "kafka") as broker, Registry(Settings().get_registry_url()) as registry:
        os.environ["SPROMPTS_BROKERS"] = broker.address
        with run_daemon():
            time_command("`serve`, until its first prediction", "ask", single_file)
            time_command("`ask`, one file", "ask", single_file)
            for name in kind_names:
                time_command(f"`ask`, {INPUT_KINDS[name]}", "ask", *files_by_kind[name])
            for name in kind_names:
                domain = f"sent {name}"
                arguments = ("send", directory / name, "--domain", domain)
                is_learned = partial(is_domain_learned, registry, domain)
                time_command(f"`send` until learned, {INPUT_KINDS[name]}", *arguments, is_complete=is_learned)
            for command in ("status", "sessions list", "batches list", "dead-letters list"):
                time_command(f"`{command}`", *command.split())
    time_command("`sessions rollback`", "sessions", "rollback", "1")


def main(arguments: Sequence[str]) -> None:
    if arguments and arguments[0] == "--write":
        write_images(Path(arguments[1]), INPUT_KINDS[arguments[2]])
        return
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SPROMPTS_HOME"] = f"{directory}/home"
        if arguments:
            os.environ["SPROMPTS_BACKBONE"] = arguments[0]
        run_benchmark(Path(directory), arguments[1:] or list(INPUT_KINDS))


if __name__ == "__main__":
    main(sys.argv[1:])
