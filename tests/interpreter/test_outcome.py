import pytest

from nestvmap.batching.reasons import LoopOnly
from nestvmap.batching.signals import Rerun
from nestvmap.interpreter.outcome import Again, Done, Loop, Seen, outcome

BYPASS = Rerun(LoopOnly.BYPASS, "tensor")


@pytest.mark.parametrize(
    ("seen", "expected"),
    [
        (Seen(), Done()),
        (Seen(changed_before=True), Done()),
        (Seen(tainted=True), Again()),
        (Seen(BYPASS), Loop(BYPASS)),
        (Seen(BYPASS, tainted=True, changed_before=True), Loop(BYPASS)),
        (Seen(change="`log`"), Done(first_only=True)),
        (Seen(change="`log`", changed_before=True), Done(first_only=True)),
        (Seen(BYPASS, change="`log`"), Again(first_alone=True)),
        (Seen(tainted=True, change="`log`"), Again(first_alone=True)),
    ],
)
def test_table(seen, expected):
    assert outcome(seen) == expected


@pytest.mark.parametrize("doom", [{"spoiled": BYPASS}, {"tainted": True}])
def test_a_second_change_in_a_doomed_pass(doom):
    found = outcome(Seen(change="`log`", changed_before=True, **doom))
    assert type(found) is Loop and found.to_the_end and "`log`" in str(found.reason)


@pytest.mark.parametrize("change", [None, "`log`"])
def test_meddling_with_a_generator_sends_all_to_the_loop(change):
    found = outcome(Seen(change=change, meddled=True))
    assert type(found) is Loop and found.to_the_end and "generator" in str(found.reason)
