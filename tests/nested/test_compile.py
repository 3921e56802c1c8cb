import random

import pytest
import torch
from nested.batches import assert_holds, assert_same_gradients, examples, sequences
from torch._dynamo.testing import CompileCounterWithBackend

from nestvmap import Jagged, RaggedShapeError, jagged
from nestvmap.nested import Partition


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # the comparisons retain the graph
        yield


def counted(f, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(f, backend=counter, fullgraph=True, **options), counter


def twenty_lengths():
    """The first batch has sizes that coincide with each other and with a fixed dim of 4."""
    draw = random.Random(0)
    lengths = [[1, 1, 1, 1], [2, 5, 3, 7], [0, 9, 1, 4]]
    return lengths + [[3, 2, *draw.choices(range(12), k=draw.randint(3, 9))] for _ in range(17)]


def doubled(batch):
    return Jagged(batch._packed * 2, batch._dims, batch._axes, batch._rows)


def assert_same(found, expected, inputs):
    def tensors(x):
        if isinstance(x, Jagged):
            return x.values(), x.offsets(), x[-1], torch.tensor(x.ragged_dims)
        return [torch.as_tensor(x)]

    found, expected = ([y for x in out for y in tensors(x)] for out in (found, expected))
    torch.testing.assert_close(found, expected)
    pairs = [(a, b) for a, b in zip(found, expected) if b.requires_grad]
    assert_same_gradients(*zip(*pairs), inputs)


def read(batch):
    return (
        doubled(batch),
        batch.offsets(),
        batch.lengths(batch.ragged_dims[0]),
        len(batch) + batch.shape[0] + batch.shape[2],
        batch.min_length + batch.max_length,
    )


def reshape(batch):
    heads = batch.view(batch.shape[0], batch.shape[1], 2, 2).transpose(1, 2)
    return doubled(heads), doubled(batch.view(-1, -1, 4)), doubled(batch.narrow(2, 1, 2))


def narrow(batch):
    return doubled(batch.narrow(0, 1, 2)), doubled(batch[1:]), doubled(batch[:-1]), batch[1] * 2


def pad(batch):
    return (
        batch.to_padded(size=16),
        batch.mask(16),
        batch[1:].to_padded(-1, (-1, 16, 4)),
        batch.to_padded(),
    )


def from_offsets(values, offsets):
    return (doubled(Jagged.from_offsets(values, offsets)),)


def from_lengths(values, lengths):
    return (doubled(Jagged.from_lengths(values, lengths)),)


def from_padded(padded, lengths, mask):
    by_mask = doubled(Jagged.from_padded(padded, mask=mask))
    return Jagged.from_padded(padded, lengths), by_mask, by_mask.to_padded(size=padded.shape[1])


def as_batch(values, lengths):
    return (jagged(values.split(lengths)),)


def as_narrowed(values, lengths):
    return (Jagged.from_lengths(torch.cat([values[:3], values]), [3, *lengths])[1:],)


def as_view(values, lengths):
    return (Jagged.from_lengths(values.view(-1, 2, 2), lengths).view(-1, -1, 4),)


def as_offsets(values, lengths):
    return torch.cat([values[:2], values]), torch.tensor([2, *lengths]).cumsum(0).int()


def as_lengths(values, lengths):
    return values, torch.tensor(lengths)


def as_padded(values, lengths):
    batch = Jagged.from_lengths(values, lengths)
    size = batch.max_length + 12
    return batch.to_padded(size=size), batch.lengths(), batch.mask(size).flip(1).long()


def run(compiled, f, prepare, lengths):
    values = torch.randn(sum(lengths), 4, requires_grad=True)
    args = prepare(values, lengths)
    assert_same(compiled(*args), f(*args), [values])


@pytest.mark.parametrize(
    ("f", "prepare", "dynamic"),
    [
        (read, as_batch, True),
        (reshape, as_view, True),
        (narrow, as_batch, None),
        (pad, as_narrowed, True),
    ],
)
def test_a_batch_as_input_compiles_once(f, prepare, dynamic):
    compiled, counter = counted(f, dynamic=dynamic)
    for lengths in twenty_lengths():
        run(compiled, f, prepare, lengths)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("f", "prepare"),
    [(from_offsets, as_offsets), (from_lengths, as_lengths), (from_padded, as_padded)],
)
def test_a_batch_built_in_the_graph_compiles_once(f, prepare):
    compiled, counter = counted(f, dynamic=True)
    for lengths in twenty_lengths()[::-1]:
        run(compiled, f, prepare, lengths)
    assert counter.frame_count == 1


def test_graph_breaks_inside_the_container_are_harmless():
    def f(values, offsets):
        batch = Jagged.from_offsets(values, offsets)[1:]
        return batch[[1, 0]], *batch.unbind()

    compiled = torch.compile(f, backend="eager")
    run(compiled, f, as_offsets, [2, 5, 3, 7])


def test_what_is_cached_does_not_matter():
    compiled, counter = counted(read, "eager")
    for i, lengths in enumerate(twenty_lengths()[:4]):
        batch = jagged(sequences(lengths, 4))
        if i % 2:
            batch._rows.positions(batch.device), batch.max_length, batch.to_nested()
        assert compiled(batch)[-1] == min(lengths) + max(lengths)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "shapes", [[(2, 4), (3, 4)], [(4, 2), (4, 3)], [(3, 2, 4), (3, 5, 2)], [(2, 3), (2, 3)]]
)
def test_a_list_is_packed_in_the_graph(shapes):
    def f(xs):
        batch = jagged(xs)
        return doubled(batch), batch.to_padded(size=6)

    xs = examples(shapes, requires_grad=True)
    assert_same(counted(f, dynamic=True)[0](xs), f(xs), xs)


def test_dims_and_sizes_may_be_symbols():
    def f(xs, dim, count):
        batch = jagged(xs, dim).view(2, 2, 2, -1).transpose(dim, dim + 1)
        return doubled(batch), batch.lengths(dim), batch.to_padded(size=(count, 2, 5, 2))

    xs = examples([(4, 2), (4, 3)], requires_grad=True)
    assert_same(counted(f, "eager", dynamic=True)[0](xs, 2, 2), f(xs, 2, 2), xs)


def test_several_ragged_dims():
    def f(batch):
        part = batch[1:].transpose(2, 3)
        return doubled(part), part.to_padded(size=7), batch.mask(7)

    compiled, counter = counted(f)
    for shapes in ([(3, 2, 4), (3, 5, 2), (3, 1, 2)], [(3, 1, 1), (3, 0, 2), (3, 6, 3), (3, 2, 2)]):
        xs = examples(shapes, requires_grad=True)
        assert_same(compiled(jagged(xs)), f(jagged(xs)), xs)
    assert counter.frame_count == 1


@pytest.mark.parametrize("holes", [False, True])
def test_nested_tensors_go_in(holes):
    def f(nested):
        return (doubled(jagged(nested)),)

    def prepare(values, lengths):
        lengths = torch.tensor([0, *lengths])
        kept = lengths[1:] // 2 if holes else None
        return (torch.nested.nested_tensor_from_jagged(values * 1, lengths.cumsum(0), kept),)

    compiled, counter = counted(f)
    for lengths in twenty_lengths():
        run(compiled, f, prepare, lengths)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("nested_input", [False, True])
def test_nested_tensors_come_out(nested_input):
    def f(x):
        out = doubled(jagged(x)).to_nested()
        return out + x if nested_input else out

    compiled, _ = counted(f)
    for lengths in ([2, 3], [4, 0, 5]):
        xs = sequences(lengths, 4, requires_grad=True)
        out = compiled(jagged(xs).to_nested() if nested_input else jagged(xs))
        assert_same([jagged(out)], [jagged([x * (3 if nested_input else 2) for x in xs])], xs)


def test_grad_by_a_batch():
    f = torch.func.grad(lambda batch: batch.values().square().sum())
    xs = sequences([2, 3], 4)
    assert_holds(counted(f)[0](jagged(xs)), [2 * x for x in xs])


def branch(batch):
    low, high = batch._rows.guarded_bounds()
    return batch.values() + (1 if high > 100 else 2 if low > 20 else 3)


@pytest.mark.parametrize("dynamic", [None, True])
def test_bounds_are_guarded_by_the_comparison_alone(dynamic):
    compiled, counter = counted(branch, "eager", dynamic=dynamic)
    for lengths in twenty_lengths():
        assert compiled(Jagged.from_lengths(torch.zeros(sum(lengths)), lengths))[0] == 3
    assert counter.frame_count == 1
    for lengths, expected in [([2, 101], 1), ([21, 100], 2), ([20, 100], 3), ([500, 500, 0], 1)]:
        assert compiled(Jagged.from_lengths(torch.zeros(sum(lengths)), lengths))[0] == expected
    assert counter.frame_count == 3


def test_bounds_are_not_computed_unless_asked_for():
    batch = jagged(sequences([2, 3, 4], 4))
    counted(narrow, "eager")[0](batch)
    assert not {"min", "max"} & batch._rows._cache.keys()


def test_bounds_of_lengths_made_in_the_graph():
    def f(batch):
        made = Jagged.from_lengths(batch.values() + 1, batch.lengths())
        unknown = made._rows.guarded_bounds(), Partition(batch.lengths() + 1).guarded_bounds()
        return made, unknown, batch[1:]._rows.guarded_bounds()

    made, unknown, inherited = counted(f)[0](Jagged.from_lengths(torch.zeros(206), [200, 2, 4]))
    assert (unknown, inherited) == ((None, None), (2, 200))
    assert counted(branch)[0](made)[0] == 2


def test_inductor_forward_and_backward():
    def f(values, offsets, padded, mask):
        batch = Jagged.from_offsets(values, offsets)[1:].view(-1, -1, 2, 2).transpose(1, 2)
        return doubled(batch), doubled(Jagged.from_padded(padded, mask=mask)).to_padded(size=12)

    def prepare(values, lengths):
        batch = Jagged.from_lengths(values, lengths)
        return *as_offsets(values, lengths), batch.to_padded(size=13), batch.mask(13)

    compiled, counter = counted(f, "inductor", dynamic=True)
    for lengths in twenty_lengths()[::-1]:
        run(compiled, f, prepare, lengths)
    assert counter.frame_count == 1
    values, offsets, padded, mask = prepare(torch.randn(20, 4, requires_grad=True), [5, 5, 4, 3, 3])
    with pytest.raises(RaggedShapeError, match=r"offsets\[1\] is 7000"):
        compiled(values, offsets * torch.tensor([1, 1000, 1, 1, 1, 1]).int(), padded, mask)
    with pytest.raises(RaggedShapeError, match=r"lengths\[0\] is 13"):
        compiled(values, offsets, padded, torch.ones_like(mask))


@pytest.mark.parametrize(
    ("f", "bad", "message"),
    [
        (lambda x, n: Jagged.from_lengths(x, n).offsets(), [1, 2], "add up to 3"),
        (lambda x, n: Jagged.from_lengths(x, n, max_length=1).offsets(), [0, 2], "makes it 2"),
        (lambda x, n: Jagged.from_padded(x, n).values(), [1, 4], r"lengths\[1\] is 4"),
        (lambda x, m: Jagged.from_padded(x, mask=m).values(), [[1, 0, 2]] * 2, r"mask\[0, 2\]"),
        (
            lambda x, n: jagged(torch.nested.nested_tensor_from_jagged(x, n)).offsets(),
            [1, 1, 2],
            "outside the compiled function",
        ),
    ],
)
def test_bad_values_raise_when_the_graph_runs(f, bad, message):
    with pytest.raises(RaggedShapeError, match=message):
        counted(f, "eager")[0](torch.ones(2, 3), torch.tensor(bad))
