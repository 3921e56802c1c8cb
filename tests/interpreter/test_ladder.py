"""Rules are broken on purpose: users get the right result and a report, and the suite fails."""

import dataclasses
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support import NON_EMPTY, batch

import nestvmap
from nestvmap.batching.registry import RULES, Rule
from nestvmap.batching.signals import Decline
from nestvmap.testing import assert_matches_loop

ROOT = Path(__file__).parent.parent.parent
ERRORS = pytest.mark.parametrize("error", [NameError, RuntimeError])


def break_rule(monkeypatch, op, error):
    def broken(*args, **kwargs):
        raise error("broken on purpose")

    monkeypatch.setitem(RULES, op, dataclasses.replace(RULES[op], function=broken))


def events(report):
    return {(event.kind, event.what) for event in report.events}


@ERRORS
@pytest.mark.parametrize("nested", [False, True], ids=["top level", "inside a rule"])
@pytest.mark.parametrize("ragged", [False, True], ids=["dense", "ragged"])
def test_a_broken_rule_is_rescued_and_reported(monkeypatch, rule_failures, error, nested, ragged):
    break_rule(monkeypatch, torch.cos, error)
    monkeypatch.setitem(RULES, torch.sin, Rule(lambda x: torch.cos(x - torch.pi / 2)))
    op, xs = torch.sin if nested else torch.cos, batch(NON_EMPTY if ragged else 3, 2)
    f = lambda x: op(x)

    with pytest.warns(nestvmap.PerformanceWarning) as caught:
        assert_matches_loop(f, xs if ragged else torch.stack(xs))
    cause = f"its rule raised {error.__name__}: broken on purpose"
    (warning,) = [w for w in caught if "without its batching rule" in str(w.message)]
    assert "torch.cos" in str(warning.message) and cause in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, f.__code__.co_firstlineno)

    report = nestvmap.explain(f)(xs if ragged else torch.stack(xs))
    assert [(e.what, e.reason) for e in report.events if e.kind == "bug"] == [("torch.cos", cause)]
    # Torch's rule needs dense operands, and is not asked after what looks like a bad call.
    by_torch = not ragged and error is NameError
    way = "fallback" if not by_torch else "rule" if nested else "torch"
    assert (way, f"torch.{op.__name__}") in events(report)
    assert cause in repr(report)

    assert len(rule_failures) == 2 and "broken on purpose" in rule_failures[0]
    rule_failures.clear()


@ERRORS
@pytest.mark.parametrize("xs", [batch(NON_EMPTY, 2), torch.ones(3, 4, 2)], ids=["ragged", "dense"])
def test_a_call_that_the_loop_rejects_is_no_bug(monkeypatch, rule_failures, error, xs):
    break_rule(monkeypatch, torch.matmul, error)
    bad = lambda x: torch.matmul(x, torch.ones(5))

    def forgiving(x):
        try:
            return bad(x)
        except RuntimeError:
            return x.cos()  # an op that succeeds must not be blamed for the one before

    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="size mismatch"):
        warnings.simplefilter("error")
        nestvmap.vmap(bad)(xs)
    assert_matches_loop(forgiving, xs, fallback="allow")
    assert "bug" not in {event.kind for event in nestvmap.explain(forgiving)(xs).events}
    assert not rule_failures


def test_a_decline_is_no_bug(monkeypatch, rule_failures):
    break_rule(monkeypatch, torch.cos, Decline)
    report = nestvmap.explain(torch.cos)(batch(NON_EMPTY))
    assert events(report) == {("fallback", "torch.cos")} and not rule_failures


PLUGIN = """
import dataclasses, torch
from nestvmap.batching.registry import RULES
import nestvmap

def raising(error):
    def rule(*args, **kwargs):
        raise error("broken on purpose")
    return rule

for op, error in ((torch.cos, NameError), (torch.tan, RuntimeError)):
    RULES[op] = dataclasses.replace(RULES[op], function=raising(error))
"""


def test_a_broken_rule_fails_the_suite(tmp_path):
    (tmp_path / "break_rules.py").write_text(PLUGIN)
    test = "tests/batching/rules/test_opinfo.py::test_matches_the_loop"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # With another seed, falling back is allowed, so that only the fixture can fail these tests.
    env |= {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, tmp_path))), "NESTVMAP_SEED": "1"}
    options = "-q", "-rE", "-p", "break_rules", "-p", "no:cacheprovider"
    tests = [f"{test}[{name}]" for name in ("cos", "tan", "sin")]
    command = [sys.executable, "-m", "pytest", *options, *tests]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 1, run.stdout + run.stderr
    assert [f"ERROR {name}" in run.stdout for name in tests] == [True, True, False], run.stdout
    for name in ("cos", "tan"):
        assert f"the rule for torch.{name} has a bug" in run.stdout
