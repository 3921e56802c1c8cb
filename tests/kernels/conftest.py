import dataclasses
import os

import pytest

from nestvmap import kernels
from tests.kernels.cases import CPU_BACKENDS

# Triton reads TRITON_INTERPRET on import, so test_triton.py reruns these tests in a new process.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=["triton"] if INTERPRETED else CPU_BACKENDS)
def backend(request):
    with kernels.use_backend(request.param):
        yield request.param


@pytest.fixture(scope="session", autouse=INTERPRETED)
def _interpreter():
    """Spare the interpreter work that it repeats, and let Triton 3.6's run with NumPy 2.4."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once_per_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once_per_module
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
