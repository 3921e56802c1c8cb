import copy
import io
import pickle
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nested.batches import assert_holds, every_layout, examples, sequences, shares_memory

from nestvmap import Jagged, NestvmapError, RaggedShapeError, jagged

FIXTURE = Path(__file__).with_name("jagged_v1.pt")


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=True, **options)


@every_layout
@pytest.mark.parametrize(
    "round_trip",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: loaded(saved(x)),
        lambda x: torch.load(  # torch 2.16 refuses `weights_only` for this format
            io.BytesIO(saved(x, _use_new_zipfile_serialization=False)), weights_only=False
        ),
    ],
    ids=["deepcopy", "pickle", "torch.save", "old torch.save"],
)
def test_round_trips(shapes, round_trip):
    whole = jagged(examples(shapes, requires_grad=True))
    for batch in (whole, whole[3:], whole[:0], whole.transpose(1, -1)):
        back = round_trip(batch)
        assert_holds(back, list(batch))
        assert back.shape == batch.shape
        assert back.values().is_leaf and back.values().requires_grad


def test_only_deep_copies_have_their_own_values():
    batch = jagged(sequences([1, 2]))
    assert shares_memory(copy.copy(batch).values(), batch.values())
    assert not shares_memory(copy.deepcopy(batch).values(), batch.values())


def test_a_narrowed_batch_leaves_its_parent_behind():
    batch = jagged(sequences([1] * 20_000))
    assert len(saved(batch[5:7])) < 3000 < len(saved(batch)) / 100


def test_map_location_moves_only_the_values():
    batch = loaded(saved(jagged(sequences([1, 2]))), map_location="meta")
    assert batch.values().is_meta
    assert batch.max_length == 2


def test_the_file_names_only_the_public_class():
    names = torch.serialization.get_unsafe_globals_in_checkpoint
    data = saved(jagged(sequences([1, 2])))
    assert names(io.BytesIO(data)) == []
    assert data.count(b"nestvmap") == data.count(b"nestvmap\nJagged\n") == 1


def test_a_version_1_file_opens():
    found = torch.load(FIXTURE, weights_only=True)
    assert_holds(found["tokens"], torch.arange(5).split([2, 0, 3]))
    images = [torch.arange(12.0).view(3, 1, 4), torch.arange(18.0).view(3, 3, 2)]
    assert_holds(found["images"], [x.transpose(1, 2) for x in images])
    assert found["one"].ragged_dims == (2,)


def test_a_bare_import_can_load_and_needs_neither_dynamo_nor_numpy():
    code = (
        "import sys; sys.modules['numpy'] = None; import torch, nestvmap;"
        f"batch = torch.load({str(FIXTURE)!r}, weights_only=True)['tokens'];"
        "print(batch.max_length, nestvmap.jagged([[1], [2, 3]]).max_length,"
        "nestvmap.Jagged.from_lengths(torch.ones(4), [4]).max_length,"
        "'torch._dynamo' in sys.modules)"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert done.stdout.split() == ["3", "2", "4", "False"], done.stderr


def encoded(*lengths):
    return [bytearray(struct.pack(f"<{len(x)}q", *x)) for x in lengths]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": encoded([1, 1], [2, 2])}, "add up to 4 rows, but `values` has 8"),
        ({"lengths": encoded([-1, 2], [-2, 3])}, "example 0 has length -1 in dim 1"),
        ({"lengths": encoded([2**32, 2], [2**32, 4])}, r"example 0 has lengths \[4294967296, "),
        ({"lengths": encoded([1, 2], [2])}, r"\[2, 1\] examples"),
        ({"lengths": encoded([8])}, "1 sets of lengths"),
        ({"lengths": [bytearray(3)] * 2}, "dim 1 are not 8-byte integers"),
        ({"lengths": None}, "not a list"),
        ({"ragged_dims": [1, 1]}, r"ragged_dims\[1\] is 1"),
        ({"ragged_dims": [1, 3]}, r"ragged_dims\[1\] is 3"),
        ({"values": torch.tensor(1.0)}, "not a dense tensor with rows"),
    ],
)
def test_an_inconsistent_file_is_refused(change, message, monkeypatch):
    batch = jagged(examples([(1, 2), (2, 3)]))
    state = batch.__getstate__() | change
    monkeypatch.setattr(Jagged, "__getstate__", lambda self: state)
    with pytest.raises(RaggedShapeError, match=message):
        loaded(saved(batch))


def test_a_later_version_asks_for_an_upgrade(monkeypatch):
    monkeypatch.setattr(Jagged, "__getstate__", lambda self: {"version": 2})
    with pytest.raises(NestvmapError, match=r"version 2.*Upgrade"):
        loaded(saved(jagged([[1]])))
