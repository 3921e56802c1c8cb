"""vmap for ragged batches in PyTorch: write a function for one example, get what a loop gives."""

from nestvmap import testing
from nestvmap.clipping import clipped_grad
from nestvmap.control.flow import cond, scan, while_loop
from nestvmap.control.norms import grad_norm
from nestvmap.control.regions.each import each
from nestvmap.data import TokenBudgetSampler, collate
from nestvmap.errors import (
    FallbackError,
    MultiLevelError,
    MutationError,
    NestvmapError,
    PerformanceWarning,
    RaggedShapeError,
    SplitError,
)
from nestvmap.extend import register_rule
from nestvmap.install import install, uninstall
from nestvmap.nested import Jagged, jagged
from nestvmap.transform import explain, vmap

__all__ = [
    "FallbackError",
    "Jagged",
    "MultiLevelError",
    "MutationError",
    "NestvmapError",
    "PerformanceWarning",
    "RaggedShapeError",
    "SplitError",
    "TokenBudgetSampler",
    "clipped_grad",
    "collate",
    "cond",
    "each",
    "explain",
    "grad_norm",
    "install",
    "jagged",
    "register_rule",
    "scan",
    "testing",
    "uninstall",
    "vmap",
    "while_loop",
]
