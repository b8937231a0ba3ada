"""Several processes on this machine, talking over the loopback interface."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@pytest.mark.parametrize(
    ("size", "checks"),
    [
        (2, "regression,nested,classification,traffic,data_parallel,lost_rank"),
        (3, "errors,regression,data_parallel,lost_rank"),
    ],
)
def test_ranks_agree_with_one_process_and_fail_together(size, checks, tmp_path):
    command = [sys.executable, Path(__file__).with_name("rank.py"), checks]
    ranks = [
        subprocess.Popen([*command, str(rank), str(size), tmp_path / "store"], env=ENVIRONMENT)
        for rank in range(size)
    ]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_the_manuals_script_runs_under_torchrun(pytestconfig, tmp_path):
    page = (pytestconfig.rootpath / "docs" / "scaling.md").read_text()
    (tmp_path / "fit.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "fit.py"]
    subprocess.run([*torchrun, *options], cwd=tmp_path, env=ENVIRONMENT, check=True, timeout=300)
    assert (tmp_path / "model.npz").exists()
