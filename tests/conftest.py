import os
import traceback

import pytest
import torch

from nestvmap.report import Recorder

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)


# `test_devices.py` sets this to rerun other tests with the simulated device as the default one.
SIMULATED = os.environ.get("NESTVMAP_DEVICE") == "sim"
if SIMULATED:
    import device

    torch.set_default_device(device.DEVICE)


@pytest.fixture(autouse=SIMULATED)
def _on_device():
    with device.counting() as costs:
        yield
    assert not costs.asserts, "this would end a CUDA context"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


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
