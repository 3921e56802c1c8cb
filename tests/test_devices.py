"""Devices other than the CPU, without one. docs/devices.md has the commands for the whole sweep."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from device_limits import NO_DEVICE, NOT_SIMULATED
from support import NON_EMPTY, batch, check

from nestvmap._compat import _torch
from nestvmap.batching import registry
from nestvmap.kernels import backend

ROOT = Path(__file__).parent.parent


def simulated(device, *arguments):
    """The simulated device claims torch's one spare back end, so it gets a process."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(
        [*command, f"--device={device}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_what_programs_cost_on_the_simulated_device():
    simulated("sim", "tests/on_device.py")


def test_a_sample_of_the_rule_tests_on_the_simulated_device():
    simulated("sim-mps", "--every=40", "tests/batching/rules")


def test_the_tests_that_a_device_leaves_out_exist():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for name in " ".join((NO_DEVICE | NOT_SIMULATED).values()).split():
        start = re.match(r"\w*", name.rpartition("::test_")[2])[0]
        assert f"def test_{start}" in source, name


def test_numba_without_its_compiler_hands_over_with_one_warning():
    pytest.importorskip("numba")
    script = """if True:
        import torch
        from nestvmap import kernels
        torch.set_num_threads(2)
        x = torch.randn(4, 1 << 13)
        for _ in range(2):
            out = kernels.segment_softmax(x.flatten(), torch.arange(5) << 13)
            torch.testing.assert_close(out, x.softmax(1).flatten())
    """
    command, environment = [sys.executable, "-Walways", "-c", script], {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(b"numba kernels cannot run") == backend._AVX


def test_a_device_with_no_index_is_the_current_one(monkeypatch):
    module = SimpleNamespace(default_generators=["first", "second"], current_device=lambda: 1)
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    assert _torch.default_generator(torch.device("cuda")) == "second"
    assert _torch.default_generator(torch.device("cuda", 0)) == "first"


def test_a_default_device_is_not_taken_for_the_mode_of_a_pass():
    """With the mode off, torch would read the size in `size * plain` as garbage."""
    plain = torch.ones(())
    scaled = registry.Rule(lambda x: x * (x.dims[0] * plain) / x.dims[0])
    with mock.patch.dict(registry.RULES, {torch.positive: scaled}), torch.device("cpu"):
        check(torch.positive, batch(NON_EMPTY, 1), split="allow")
