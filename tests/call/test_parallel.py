"""DDP and FSDP on two gloo ranks, against the gradients of one process."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_two_ranks(tmp_path):
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent.parent)}
    command = [sys.executable, HERE / "two_ranks.py"]
    ranks = [
        subprocess.Popen([*command, str(rank), tmp_path], stdout=subprocess.PIPE, env=env)
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            outcomes = json.loads(rank.communicate(timeout=100)[0].splitlines()[-1])
            failures = [f"{name}: {error}" for name, error in outcomes.items() if error]
            assert outcomes and not failures, "\n".join(failures)
    finally:
        for rank in ranks:
            rank.kill()
