"""A private name that torch removes costs only its own feature, and never a wrong result.

The names of one feature are removed together. NESTVMAP_LONG=1 also removes each name alone.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nestvmap._compat._registry import MISSING, NAMES, PATCHES, Feature
from nestvmap.batching.registry import ABSENT
from nestvmap.compiler import tracer  # noqa: F401  (it looks up Dynamo's names)
from nestvmap.control import hooks

hooks.add()

HERE = Path(__file__).parent
TRANSFORMS = {"grad", "shared grad", "vjp", "jvp", "shared jvp"}
INSIDE = {"plain", "attention", "autocast", "torch rule", *TRANSFORMS}
# What may get slower, and what may raise.
COSTS = {
    Feature.BATCHING: ({*INSIDE, "compiled"}, set()),
    Feature.COMPILE: ({"compiled"}, set()),
    Feature.INSTALL: (set(), {"installed"}),
    Feature.NESTED: (set(), {"nested"}),
    Feature.TRANSFORMS: (TRANSFORMS, set()),
    Feature.TORCH_RULES: ({"torch rule"}, set()),
    Feature.ATTENTION: ({"attention"}, set()),
    Feature.FAST_GRAD: (set(), set()),
    Feature.NONE: (set(), set()),
}


def removals():
    """{id: (names, feature)}"""
    found = {"checkpoint": (["torch.utils.checkpoint._StopRecomputationError"], Feature.NONE)}
    for path, feature in NAMES.items():
        if path not in MISSING and not (path in PATCHES and feature is Feature.NONE):
            key = feature.name + " patches" * (path in PATCHES)
            found.setdefault(key, ([], feature))[0].append(path)
            if os.environ.get("NESTVMAP_LONG") == "1":
                found[path] = [path], feature
    return found


REMOVALS = removals()


@pytest.fixture(scope="module")
def outcomes():
    sets = {",".join(names) for names, _ in REMOVALS.values()}
    env = {**os.environ, "PYTHONPATH": str(HERE.parent.parent), "NESTVMAP_BACKEND": "torch"}
    command = [sys.executable, HERE / "without_names.py", *sets]
    printed = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout
    return dict(map(json.loads, printed.splitlines()))


def test_this_torch_has_every_name():
    assert not MISSING.keys() - PATCHES.keys()  # `test_patches.py` covers the rest


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_missing_names_cost_only_their_feature(outcomes):
    for key, (names, feature) in REMOVALS.items():
        results, (slower, raising) = outcomes[",".join(names)], COSTS[feature]
        assert isinstance(results, dict), f"without {key}: {results}"
        for name, result in results.items():
            where = f"without {key}, {name}: {result}"
            named = f"torch {torch.__version__} has no " in result
            if name in raising and (result != "right" or key == feature.name or key in PATCHES):
                assert result.startswith("NestvmapError") and named, where
            elif name in slower and feature in (Feature.BATCHING, Feature.COMPILE):
                assert result.startswith("slow") and named, where
            elif name in slower or name == "dense vmap":  # the latter always runs the loop
                assert result == "right" or result.startswith("slow"), where
            else:
                assert result == "right", where


def test_every_op_that_is_named_exists():
    in_some = {"torch.cholesky", "torch.qr", "F.linear_cross_entropy"}  # of the supported releases
    assert not {name for name in ABSENT - in_some if not name.rpartition(".")[2].startswith("_")}


def test_the_import_survives_the_removal_of_deprecated_ops():
    source = """if True:
        import torch
        for name in "chain_matmul ger lu_solve norm range svd triangular_solve lu".split():
            vars(torch).pop(name, None)
        del torch.nn.functional.upsample, torch.Tensor.storage
        import nestvmap
        assert nestvmap.vmap(torch.sum)([torch.ones(2), torch.ones(3)]).tolist() == [2, 3]
    """
    subprocess.run([sys.executable, "-c", source], cwd=HERE.parent.parent, check=True)
