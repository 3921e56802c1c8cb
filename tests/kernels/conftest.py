import importlib.util
import os

import pytest

from nestvmap import kernels

# Triton reads TRITON_INTERPRET on import, so test_triton.py runs these tests again in a new process.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU_BACKENDS = ["reference", "torch", *["numba"] * bool(importlib.util.find_spec("numba"))]


@pytest.fixture(params=["triton"] if INTERPRETED else CPU_BACKENDS)
def backend(request):
    with kernels.use_backend(request.param):
        yield request.param
