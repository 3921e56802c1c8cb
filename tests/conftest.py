import os
import traceback
import zlib
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from device_limits import suits

from nestvmap.interpreter import plans
from nestvmap.report import Recorder

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)


if not hasattr(torch.jit, "script"):  # torch has removed it, and torch_geometric's import needs it
    with mock.patch.object(torch.jit, "script", lambda f: f, create=True):
        import torch_geometric  # noqa: F401


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "cuda", "sim", "sim-triton", "sim-mps"],
        help="the default device; docs/devices.md describes the simulated ones",
    )
    parser.addoption("--every", type=int, default=1, metavar="N", help="run one test in N")


def pytest_configure(config):
    name = config.getoption("device")
    if name.startswith("sim"):
        import device

        torch.set_default_device(device.DEVICE)
    elif name == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # the tolerances are those of float32
        torch.set_default_device(name)


def pytest_collection_modifyitems(config, items):
    every, name = config.getoption("every"), config.getoption("device")
    items[:] = [
        item
        for item in items
        if zlib.crc32(item.nodeid.encode()) % every == 0 and suits(name, item.nodeid)
    ]


@pytest.fixture(autouse=True)
def _simulated(pytestconfig):
    name = pytestconfig.getoption("device")
    if not name.startswith("sim"):
        yield
        return
    import device

    habits = {"sim": nullcontext, "sim-triton": device.with_triton, "sim-mps": device.as_mps}
    with device.counting() as costs, habits[name]():
        yield
    assert not costs.asserts, "this would end a CUDA context"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _checked_plans(request, monkeypatch):
    """In these tests, each use of a plan is compared with what the rule itself gives."""
    if request.path.name == "test_programs.py" or "rules" in request.path.parts[-3:]:
        monkeypatch.setattr(plans, "CHECKING", True)


@pytest.fixture(autouse=True)
def rule_failures(monkeypatch):
    """Users get a safety net under a rule that raises. A test fails unless it empties this list."""
    failures, report = [], Recorder.rule_failed

    def note(self, op, error, line):
        failures.append(
            f"the rule for {op} has a bug:\n{''.join(traceback.format_exception(error))}"
        )
        report(self, op, error, line)

    monkeypatch.setattr(Recorder, "rule_failed", note)
    yield failures
    assert not failures, failures[0]
