"""Conformance cases drawn at random. VITOPS_TEST_EXAMPLES says how many a test gets."""

import os
from dataclasses import fields, replace

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from vitops.testing._attention_case import AttentionCase
from vitops.testing._grid_bias_case import GridBiasCase
from vitops.testing._rotary_case import RotaryCase

EXAMPLES = int(os.environ.get("VITOPS_TEST_EXAMPLES", 30))

# Hypothesis also draws the numbers that it finds in our imported modules, so its examples would follow the test order.
providers._get_local_constants = providers.Constants

# Kernels change course at their tiles' edges.
lengths = st.integers(0, 9) | st.sampled_from([15, 16, 17, 31, 63, 64, 65, 127, 128, 129]) | st.integers(0, 150)
head_sizes = st.sampled_from([8, 16, 64, 72, 80]) | st.integers(1, 100)
sides = st.sampled_from([-1, 0, 1, 62, 63, 64, 65, 128]) | st.integers(-1, 80)
grad_layouts = st.sampled_from(["contiguous", "every other", "odd offset", "heads first", "channels first", "expanded"])
layouts = grad_layouts | st.sampled_from(["packed", "overlapping"])
table_dtypes = st.sampled_from([None, torch.bfloat16, torch.float16])
names = st.integers(0, 2**32).map("seed {}".format)  # a case's values follow from its name


@st.composite
def attention_cases(draw, lse_grad=True, one_at_least=0):
    """One of the segments has `one_at_least` queries and keys."""

    def with_that_segment(others):
        return (*others[:place], one_at_least + draw(lengths), *others[place:])

    others = draw(st.lists(lengths, max_size=3))
    place = draw(st.integers(0, len(others)))
    queries = with_that_segment(others)
    head_size, k_heads, layout = draw(head_sizes), draw(st.integers(1, 2)), draw(layouts)
    pairs = draw(st.none() | st.integers(0, head_size // 2))
    own_keys = pairs is None and layout != "packed" and draw(st.booleans())
    return AttentionCase(
        draw(names),
        queries,
        with_that_segment([draw(lengths) for _ in others]) if own_keys else None,
        tail=draw(st.sampled_from([0, 1, 3, 70])),
        heads=k_heads * draw(st.integers(1, 3)),
        k_heads=k_heads,
        head_size=head_size,
        v_size=draw(st.none() | head_sizes),
        layout=layout,
        grad_layout=draw(grad_layouts),
        pairs=pairs,
        interleaved=draw(st.booleans()),
        table_dtype=draw(table_dtypes),
        scale=draw(st.sampled_from([None, None, 0.2, -0.1, 0.0])),
        causal=draw(st.booleans()),
        window=draw(st.none() | st.tuples(sides, sides)),
        max_seqlen=draw(st.sampled_from([None, 0, 1, 150])),
        offsets=draw(st.sampled_from(["int32", "int64", "strided", "host"])),
        nan_segment=draw(st.sampled_from([None, *range(place), *range(place + 1, len(queries))])),
        lse_grad=lse_grad and draw(st.booleans()),
    )


@st.composite
def changed_cases(draw):
    """With a soft cap or slopes, or with a grid's bias."""
    case = draw(attention_cases())
    if draw(st.booleans()):
        softcap = draw(st.sampled_from([None, 0.5, 30.0]))
        return replace(case, softcap=softcap, slopes=draw(st.sampled_from([None, "by head", "by segment"])))
    columns = draw(st.sampled_from([14, 16, 64]) | st.integers(1, 70))
    grid = -(-max(*case.lengths, 1) // columns) + draw(st.integers(0, 2)), columns
    plain = replace(case, k_lengths=None, pairs=None, causal=False, window=None)
    given = {each.name: getattr(plain, each.name) for each in fields(plain)}
    return GridBiasCase(**given, grid=grid, hides=draw(st.booleans()))


@st.composite
def rotary_cases(draw):
    head_size, batch = draw(head_sizes), tuple(draw(st.lists(st.integers(0, 3), max_size=2)))
    return RotaryCase(
        draw(names),
        tokens=draw(lengths),
        batch=batch,
        table_batch=tuple(draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]),
        heads=draw(st.integers(1, 5)),
        k_heads=draw(st.none() | st.integers(1, 3)),
        head_size=head_size,
        pairs=draw(st.integers(0, head_size // 2)),
        interleaved=draw(st.booleans()),
        table_dtype=draw(table_dtypes),
        layout=draw(layouts),
        grad_layout=draw(grad_layouts),
    )


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
    )


def for_all(*strategies, examples=EXAMPLES):
    """Run the decorated function at once, on the same examples every time."""
    return lambda function: seeded(examples)(given(*strategies)(function))()
