import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from launching import free_port
from picture_files import encoded, write_files

PHOTOS = {"a.png": 10, "b.png": 20, "c.png": 30, "d.png": 40, "cut.png": encoded(1)[:45], "empty.jpg": b""}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two real ranks saw. The first build takes longer than their collective timeout."""
    root = tmp_path_factory.mktemp("ranks")
    folders = {"photos": PHOTOS, "copy": PHOTOS, "edited": PHOTOS | {"d.png": 41}, "ruined": {"a.png": b""}}
    for name, files in folders.items():
        write_files(root / name, files)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    shared |= {"GAN_DDP_CACHE": str(root / "cache"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("data_ranks_worker.py"), root]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}, **pipes) for r in "01"
    ]
    try:
        outputs = [process.communicate(timeout=180) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [json.loads(out.splitlines()[-1]) | {"stderr": err} for out, err in outputs]


@pytest.mark.slow
def test_one_rank_builds_and_the_other_waits_beyond_the_timeout(ranks):
    assert [rank["builds"] for rank in ranks] == [1, 0]


def test_all_ranks_skip_the_same_files_and_one_says_so(ranks):
    assert sorted(ranks[0]["greys"] + ranks[1]["greys"]) == [10, 20, 30, 40]
    assert "cut.png" in ranks[0]["stderr"] and "empty.jpg" in ranks[0]["stderr"]
    assert "cut.png" not in ranks[1]["stderr"]


def test_a_mistake_on_one_rank_is_raised_on_all(ranks):
    assert all("No usable image" in rank["ruined"] and "does not exist" in rank["missing"] for rank in ranks)


def test_nodes_must_hold_the_same_content(ranks):
    assert ranks[0]["copies"] == ranks[1]["copies"]
    assert all("Ranks 0 and 1 see different data" in rank["different"] for rank in ranks)
