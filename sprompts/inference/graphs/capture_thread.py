"""The one thread of a process that captures graphs. It never exits, as `capture_graph` requires."""

import atexit
import threading
from collections.abc import Callable
from functools import cache
from queue import Queue

EXIT_TIMEOUT_SECONDS = 10


class CaptureThread:
    """Runs jobs in order. At exit, it finishes the current job and drops the others."""

    def __init__(self) -> None:
        self._jobs: Queue[tuple[Callable[[], None], threading.Event]] = Queue()
        self._job_lock = threading.Lock()
        self._is_stopping = False
        threading.Thread(target=self._run_jobs, name="graph-capture", daemon=True).start()
        atexit.register(self._stop)

    @property
    def is_idle(self) -> bool:
        return not self._jobs.unfinished_tasks

    def submit_job(self, job: Callable[[], None]) -> threading.Event:
        """Queue `job`, which must not raise, and return an event that is set when it has ended."""
        completion = threading.Event()
        self._jobs.put((job, completion))
        return completion

    def wait_until_idle(self) -> None:
        """Block until all submitted jobs have run."""
        self._jobs.join()

    def _run_jobs(self) -> None:
        while True:
            job, completion = self._jobs.get()
            with self._job_lock:
                if not self._is_stopping:
                    job()
            del job  # It refers to a snapshot's memory.
            self._jobs.task_done()
            completion.set()

    def _stop(self) -> None:
        # A daemon thread that is inside torch when the interpreter finalizes can abort the process.
        self._is_stopping = True
        if self._job_lock.acquire(timeout=EXIT_TIMEOUT_SECONDS):
            self._job_lock.release()


@cache
def get_capture_thread() -> CaptureThread:
    """Return the thread, which the first call starts."""
    return CaptureThread()
