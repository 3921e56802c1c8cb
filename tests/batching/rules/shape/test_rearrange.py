import torch
from layouts import ANY, FILLED, check_layout, check_raises, each, places
from support import LENGTHS, NON_EMPTY, batch, check, check_compiled

TABLE = torch.randn(24, 2, requires_grad=True)


@each(ANY, "dims")
@each(
    {
        "flip": lambda x: (x.flip(0, 2), x.flip(dims=[-2]), x.fliplr(), torch.flipud(x)),
        "rot90": lambda x: [x.rot90(k, (2, 0)) for k in range(-1, 3)],
        "roll": lambda x: (x.roll(2), x.roll((1, -5), (0, 2)), x.roll(x.shape[0] // 2, dims=1)),
        "diff": lambda x: (x.diff(), x.diff(2, 0, append=x), (x > 0).diff(dim=1, prepend=x < 1)),
        "repeat": lambda x: (x.repeat(2, 2, 1, 3), x.repeat(1, x.shape[0] % 3, 0), x.tile((2,))),
        "interleave": lambda x: (x.repeat_interleave(2), x.repeat_interleave(x.shape[0], dim=2)),
        "interleave by counts": lambda x: [
            x.repeat_interleave(counts, d)
            for d in (0, 1)
            for counts in (places(3, x.shape[d]), torch.tensor([2]), (x > 1).sum())
        ],
    }
)
def test_rearrangements(f, dims):
    check_layout(f, dims)


@each(FILLED, "dims")
def test_unfold(dims):
    def f(x):
        y = torch.cat([x, x])
        return y.unfold(0, 2, 3), x.unfold(1, 2, 1), x.unfold(-1, x.shape[-1] // 2, x.shape[0])

    check_layout(f, dims)


def test_channel_shuffle_and_reversed():
    check(lambda x: (torch.channel_shuffle(x, 2), reversed(x)), batch(NON_EMPTY, 6, LENGTHS))


def test_a_shared_input_with_per_example_counts():
    def f(i):
        n = i.shape[0]
        return (
            TABLE.roll(n, 0),
            TABLE[0].repeat(n, 2),
            TABLE[:2].repeat_interleave(n, 0, output_size=2 * n),
            TABLE.unfold(0, n, 5),
            torch.repeat_interleave(i.int()),
        )

    check(f, batch(LENGTHS, dtype=torch.int64))


def test_copies_do_not_alias():
    def f(x):
        y = x.clone()
        copies = torch.t_copy(y), torch.select_copy(y, 1, 0), torch.slice_copy(y), y.repeat(1, 1)
        y.mul_(2)
        return copies, torch.alias_copy(y), torch.unbind_copy(y, 1)

    check(f, batch(LENGTHS, 2))


@each(
    {
        "window": lambda x: x.unfold(0, 2, 1),
        "counts": lambda x: x.repeat_interleave(torch.tensor([1, 2])),
        "negative count": lambda x: x.repeat_interleave(torch.arange(x.shape[0]) - 1),
        "output_size": lambda x: x.repeat_interleave(torch.tensor([2]), output_size=4),
        "repeat": lambda x: x.repeat(-1),
    }
)
def test_bad_calls_raise(f):
    check_raises(f, batch((2, 1, 3)))


def test_compiled():
    def f(x):
        y = x.flip(0) + x.roll(1, 0)
        return (
            y.diff(dim=0),
            y.repeat(2, 1),
            y.unfold(0, 1, 2),
            y.repeat_interleave((x[:, 0] > 0).long(), 0),
        )

    check_compiled(f, batch(NON_EMPTY, 2))
