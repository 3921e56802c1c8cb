"""The Triton kernels without a GPU: in the interpreter, and compiled ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nestvmap.kernels import on_flash

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


def run(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_kernels_match_the_loop_in_the_interpreter():
    """Every path of every kernel. docs/kernels.md has the command for all the cases."""
    chosen = (
        "test_float32 and not (min or log_softmax-scalar or mean-3x7 or product-1x3"
        " or distance-2x37 or variance or deviation-3x7) or test_float32 and minkowski-0.5"
        " or half_precision and (mean or softmax or matmul or attention)"
        " or one_long and (sum-scalar or triton-max-scalar or triton-softmax-18 or outer-1x17)"
        " or infinities_and_nans and scalar or masked_rows or test_program"
        " or zeros_keeps or special and (argsort or test_topk or test_select or running)"
        " or scans and dims0 or same_numbers"
    )
    files = [
        f"tests/kernels/test_{name}.py" for name in ("values", "order", "noise", "through_vmap")
    ]
    run("pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files, interpret=True)


def test_kernels_compile_for_sm80_and_sm90_without_spills_or_recompilation():
    report = run("tests.kernels.ahead_of_time", interpret=False)
    assert "sm_80" in report and "sm_90" in report


@pytest.mark.parametrize("causal", [False, True])
def test_torchs_varlen_ops_accept_our_calls(causal, monkeypatch):
    monkeypatch.setattr(on_flash, "reaches", lambda device: True)
    q, k, v = torch.empty(300, 3, 4, 64, dtype=torch.bfloat16, device="meta").unbind(1)
    offsets = torch.empty(3, dtype=torch.int64, device="meta")
    options = offsets, offsets, None, 0.1, causal, 0.0, 200, 200
    out, stats = on_flash.attention(q, k, v, None, None, *options)
    grads = on_flash.attention_backward(out, q, k, v, None, None, out, stats, *options, False)
    assert stats.shape == (300, 4, 2)
    assert [x.shape for x in (out, *grads[:3])] == [q.shape] * 4
