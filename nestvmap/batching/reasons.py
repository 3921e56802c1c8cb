"""Why examples leave the batch, each reason with its remedy.

Warnings, `explain` and `docs/reasons.md` all take their words from here. In a text, `{}` stands for
the op or argument concerned.
"""

from __future__ import annotations

import enum

CONTROL_FLOW = (
    "For an `if`, write nestvmap.cond(test, then_fn, else_fn). For a `while`, write "
    "state = nestvmap.while_loop(test_fn, body_fn, state), with a tuple for state."
)
EACH = (
    "Put that step into a function that returns tensors or numbers, and wrap it in nestvmap.each."
)
SCAN = (
    "Put the loop into a function, and wrap that in nestvmap.each. If a trip uses only the next "
    "row, carry, ys = nestvmap.scan(step, carry, xs) is faster."
)


class Reason(enum.Enum):
    def __init__(self, text: str, remedy: str) -> None:
        self.text, self.remedy = text, remedy

    def about(self, subject: str) -> str:
        return self.text.format(subject)


class Divergence(Reason):
    """What Python asked for, and got different answers to. The batch splits."""

    LENGTH = (
        "len() of a ragged tensor",
        f"Write x.shape[0], or an op on the whole tensor. Is it for a loop? {SCAN}",
    )
    SIZE_AS_NUMBER = (
        "a size used as a Python number",
        f"Pass the size itself to torch, as in torch.arange(n). Is it for a loop? {SCAN}",
    )
    SIZE_AS_TEXT = "a size used as text", "Return the size, and format it outside the function."
    SIZE_CONDITION = (
        "a condition on a size",
        CONTROL_FLOW,
    )
    SIZE_IN_OP = (
        "the way that an op treats a size",
        "This op has a special case for some lengths, as squeeze() has for 1. Name the dims that "
        "it should work on, or keep those lengths out of the batch.",
    )
    TENSOR_CONDITION = (
        "a condition on a tensor",
        CONTROL_FLOW,
    )
    TENSOR_AS_NUMBER = (
        "a tensor used as a Python number",
        f"Keep the value as a tensor. If Python needs it: {EACH}",
    )
    TENSOR_AS_LIST = "tolist()", f"Keep the values as a tensor. If Python needs them: {EACH}"
    SLICES = (
        "the number of slices along a ragged dim",
        SCAN,
    )
    PIECES = "the number of pieces of a split", "Cut into a fixed number of pieces, or use unfold."
    RESULT_FORM = (
        "the rank or the number of results of {}",
        "Make the rank and the number of results independent of the example.",
    )
    PYTHON_RESULT = "the result of {}", "Keep the value as a tensor."
    REQUIRES_GRAD = "requires_grad", "Put the tensors that require grad in a call of their own."
    CARRY = (
        "the structure of what cond, while_loop or scan returns",
        "Give the carry the same structure, ranks and dtypes before and after a trip.",
    )
    REGION = (
        "the form of what {} returns",
        "Return tensors, ints and floats, with the same structure, ranks and dtypes each time.",
    )
    STRUCTURE = (
        "the structure of `{}`",
        "Give all items the same keys and types: fill a gap with the default that the function "
        "would use, or make one call for each structure. For a loop over an example's list, write "
        "nestvmap.vmap(fn)(items) inside the function.",
    )
    VALUE = (
        "the value of `{}`",
        "Only tensors, ints and floats can differ within a batch. Convert it to one beforehand, or "
        "use it outside the function.",
    )


BY_VALUE = frozenset(
    (
        Divergence.TENSOR_CONDITION,
        Divergence.TENSOR_AS_NUMBER,
        Divergence.TENSOR_AS_LIST,
        Divergence.PYTHON_RESULT,
    )
)


class LoopOnly(Reason):
    """What a batch cannot stand in for. The examples run one at a time, on plain tensors."""

    REAL_TENSOR = (
        "{} needs a real tensor",
        EACH,
    )
    SIZE_AS_KEY = (
        "a size is used as a key",
        f"Index a tensor with the size, or slice a value for the longest. Otherwise: {EACH}",
    )
    BYPASS = (
        "a per-example {} reached code that bypasses torch's overrides",
        EACH,
    )
    SUBCLASS = "{} is given a tensor subclass", "Convert it with as_subclass(torch.Tensor)."
    SPARSE = "{} makes a sparse tensor or gradient", "Use the dense form of the op."
    OPTION = "{} has no batched form", f"Leave that option out. If you need it: {EACH}"
    AUTOGRAD_GRAPH = (
        "{} works on one example's autograd graph",
        "For a gradient per example use torch.func.grad. Call backward outside the function.",
    )
    OWN_BACKWARD = (
        "{} has its own backward for one example",
        "Pass a Function every tensor as an argument. Apply a custom op to shared tensors outside "
        "the function.",
    )
    SAVED_TENSOR_HOOK = (
        "a saved-tensor hook, or a checkpoint that is nested or selective, runs after the call",
        "Use one plain checkpoint, apart from cond, while_loop, scan and an inner vmap, or put it "
        "around the call.",
    )
    GRADIENTS_ON = (
        "the function turns gradients on, in inference mode or with inputs that require them",
        "Make the call with gradients on, or detach the inputs and use torch.no_grad.",
    )
    TRANSFORM = (
        "{} is not batched inside vmap",
        "Use torch.func's grad, vjp, jvp, jacrev, jacfwd or vmap, with tensors as arguments.",
    )
    STRIDES = (
        "{} depends on strides, which a batch does not have",
        "Clone the tensor before you write to it or ask about its layout.",
    )
    OUTSIDE_WRITE = (
        "{} writes to a tensor that no op in the call made",
        "Clone the tensor first, or return the new value.",
    )
    UNTRACKED_WRITE = "a write goes {}", "Compute a new tensor instead of writing in place."
    EXPOSED = (
        "a tensor shares its memory with code outside torch",
        "Give NumPy a copy, or convert after the last write.",
    )
    CHANGE = (
        "it changes {}, which later examples may depend on",
        "Return the new value instead, or keep it in the example's own dict or object. Fill a "
        "cache before the call, and draw with torch's random ops.",
    )
    TOO_LARGE = (
        "it may change `{}`, which is too large to watch",
        "Look the values up outside the function, and map over them too.",
    )
    LINK = (
        "it may follow `{}`, which leads to other examples",
        "Look the values up outside the function, and map over them too.",
    )
    RANDOM_BRANCH = (
        "Python depends on a value after a draw that a later pass cannot repeat",
        "Use nestvmap.cond, or draw outside a compiled function or a device's fused kernel.",
    )
    GENERATOR = (
        "it makes, seeds, rewinds or reads a generator of torch's, or draws out of vmap's sight",
        "Make and seed generators outside the function, and draw with torch's own random ops.",
    )
    CARRY = (
        "cond, while_loop or scan carries a {}, which cannot differ between examples",
        "Carry a tensor or a list instead, or close over it if it never changes.",
    )
    UNUSED_CARRY = (
        "a step of while_loop or scan has an infinite derivative, which not every example may use",
        "Keep the derivative finite, as in (x + eps).sqrt().",
    )
    IDLE = (
        "{} may return its argument, and so keep its history although gradients are off",
        "Detach the tensor first, or make the call outside no_grad.",
    )
    UNEVEN = (
        "{} differs between examples, or may",
        "Put the tensors that require grad in a call of their own.",
    )
    SAME_DRAW = (
        'a branch or a trip draws random numbers, with randomness="same"',
        "Draw before cond, while_loop or scan.",
    )
    OBJECT_AS_KEY = (
        "a mapped {} is compared or used as a key",
        "Look the value up outside the function, and map over the results too.",
    )
    OWN_OBJECT = (
        "it may depend on the {} of the caller's own item",
        "Map over an index or over that value too.",
    )
    CHANGED_ITEM = (
        "it changes `{}` in a way that only the example's own object can follow",
        "Return the new value instead.",
    )
    SHARED_MEMORY = (
        "it writes to memory or an item that several examples or arguments share",
        "Give each example its own, or copy it before writing.",
    )
    FUSED_PADDING = (
        "nn.TransformerEncoder may give zeros for the tokens that its padding mask hides",
        "Leave the padding out, or make the encoder with enable_nested_tensor=False.",
    )
    TENSOR_AS_TEXT = (
        "it turns a tensor into text that it may read",
        "Return the tensor, and format it outside the function.",
    )
    OWN_LIST = (
        "an inner example's list is used for more than len() and vmap",
        "For a loop over it, write nestvmap.vmap(fn)(items).",
    )
    INNER_RESULTS = (
        "the ragged results of an inner vmap are used for more than len() and vmap",
        "Map over them again, or return them.",
    )
    INNER_WRITE = (
        "an inner vmap changes its items, or a tensor of the outer function",
        "Return the new value instead.",
    )
    INNER_CHANGE = (
        "it changes something within {}, or may do what cannot be taken back",
        "Return the new value instead. Fill a cache before the call.",
    )
    INNER_DRAW = (
        'an inner vmap draws random numbers, with randomness="same" at one level',
        'Pass randomness="different" to both, or draw outside the inner vmap.',
    )
    REGION = (
        "{}, so the batch cannot go on after it",
        "Give nestvmap.each a function that only computes tensors and numbers from its arguments.",
    )
    BAD_CALL = "{}", "The loop probably raises here too. Check the arguments."
    EXCEPTION = (
        "batched, it raised {}",
        f"If the loop does not raise, some code takes only real tensors or numbers. {EACH}",
    )
    TOO_MANY_GROUPS = (
        "the batch splits into too many groups",
        f"Remove the cause of the split. Otherwise: {EACH}",
    )


# With another grad mode, these do not arise.
FOR_GRADIENTS = frozenset(
    (
        LoopOnly.AUTOGRAD_GRAPH,
        LoopOnly.OWN_BACKWARD,
        LoopOnly.GRADIENTS_ON,
        LoopOnly.UNUSED_CARRY,
        LoopOnly.UNEVEN,
        LoopOnly.IDLE,
    )
)


class NotCompiled(Reason):
    """What runs batched in eager mode, but does not fit into one graph."""

    VALUE_NEEDED = (
        "{} depends on the examples' sizes or values",
        "Keep the value as a tensor, and choose with torch.where.",
    )
    FALLBACK = "{}", "Use an op that has a rule, or add one with nestvmap.register_rule."
    INPUT_WRITE = (
        "a write to an input that is a list or shares its memory",
        "Pass a Jagged of its own, or clone the input before writing.",
    )
    PYTHON_STATE = (
        "{} changes Python state that outlives the function",
        "Return the value from the function instead.",
    )
    PART = "the compiled function {}", "Do that outside the compiled function."
    PYTHON_DRAW = "the function draws from Python's `random`", "Draw with torch."
    DYNAMO_BYPASS = (
        "Dynamo traces `{}` without asking torch's overrides",
        "Use another spelling of the op.",
    )
