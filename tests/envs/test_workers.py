from contextlib import closing
from pathlib import Path

from agentrl_envs.workers import Worker
from tqdm import tqdm


class Indexer:
    def semaphores(self):
        list(tqdm(range(3), disable=True))  # as bm25s does
        return [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/sem" in line]


def test_a_library_s_progress_bar_leaves_no_semaphore_behind():
    with closing(Worker(Indexer)) as worker:
        assert worker.call("semaphores", timeout=60) == []
