"""Along each axis that its rule allows, a primitive in tiles gives what it gives whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxops._lean.graph.graph import Graph, operands_from_outside
from jaxops._lean.graph.jaxprs import bind, evaluate, from_jaxpr
from jaxops._lean.graph.rules import RULES, Kind, Total
from jaxops._lean.tiles import bits, loops
from jaxops._lean.tiles.stages import Stages
from jaxops._lean.tiles.ways import Place, way_through
from tests.helpers import normal
from tests.support.lean import assert_close
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")
SHAPE = 6, 5, 4
ADD = lax.ScatterDimensionNumbers((1,), (1,), (1,), (0,), (0,))
IMAGES = "NWC", "WIO", "NWC"


def integers(x, high=8):
    """Some are out of range."""
    return (high * x).astype(jnp.int32)


def pool(reduce, start):
    return lambda x, y: lax.reduce_window(x, start, reduce, (1, 2, 1), (1, 2, 1), "SAME")


def gradient(function, argnum=0):
    return jax.grad(lambda *args: jnp.sin(function(*args)).sum(), argnum)


def convolve(x, y, groups=1):
    kernel = y[:2, : 4 // groups]
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, IMAGES, groups)


def ragged(x, y):
    return lax.ragged_dot(x[..., 0], y[:4], jnp.array([2, 0, 1, 2]))


def picked(x, labels, mode):
    return jnp.nan_to_num(jnp.take_along_axis(x, labels, 2, mode))


def keys(x):
    return jax.vmap(jax.random.key)(integers(x[:, 0, 0], 1000))


# By the primitive: a function whose last such step is tested, and the axes that must pass.
CASES = [
    ("mul", lambda x, y: x * y[:, :1], 3),
    ("select_n", lambda x, y: jnp.where(x > y, x, y), 3),
    ("clamp", lambda x, y: lax.clamp(-abs(y), x, 1.0), 3),
    ("convert_element_type", lambda x, y: x.astype(int), 3),
    ("bitcast_convert_type", lambda x, y: lax.bitcast_convert_type(x, jnp.uint16), 3),
    ("broadcast_in_dim", lambda x, y: lax.broadcast_in_dim(x[:, :1, 0], (3, 6, 5), (1, 2)), 3),
    ("iota", lambda x, y: lax.broadcasted_iota(float, SHAPE, 0), 3),
    ("transpose", lambda x, y: x.transpose(1, 2, 0), 3),
    ("reshape", lambda x, y: x.reshape(30, 1, 4), 3),
    ("reshape", lambda x, y: x.reshape(2, 3, 20), 2),
    ("reshape", lambda x, y: x.reshape(5, 6, 4), 1),
    ("squeeze", lambda x, y: x[:, :1].squeeze(1), 2),
    ("slice", lambda x, y: lax.slice(x, (0, 1, 0), SHAPE, (1, 1, 2)), 1),
    ("dynamic_slice", lambda x, y: lax.dynamic_slice(x, [*integers(y[0, 0, :3])], (6, 2, 4)), 2),
    ("dynamic_update_slice", lambda x, y: lax.dynamic_update_slice(x, y[:, :2], (1, 2, 0)), 2),
    ("pad", lambda x, y: lax.pad(x, 1.0, [(0, 0, 0), (1, -1, 0), (0, 0, 1)]), 1),
    ("rev", lambda x, y: x[:, ::-1], 2),
    ("concatenate", lambda x, y: jnp.concatenate([x, y], 1), 2),
    ("split", lambda x, y: jnp.split(x, 2, 2), 2),
    ("stack", lambda x, y: jnp.stack([x, y], 1), 3),
    ("unstack", lambda x, y: jnp.unstack(x, axis=1), 2),
    ("tile", lambda x, y: jnp.tile(x, (1, 2, 1)), 2),
    ("reduce_sum", lambda x, y: x.sum((0, 2)), 3),
    ("reduce_sum", lambda x, y: integers(x).sum(0), 3),
    ("reduce_max", lambda x, y: (x - 9).max(1), 3),
    ("reduce_min", lambda x, y: (integers(x) + 99).min(0), 3),
    ("reduce_prod", lambda x, y: x.prod(1), 2),
    ("reduce_and", lambda x, y: (x > -1).all(1), 2),
    ("reduce_or", lambda x, y: (x > 1).any(1), 2),
    ("argmax", lambda x, y: x.argmax(1), 2),
    ("argmin", lambda x, y: x.argmin(0), 2),
    ("top_k", lambda x, y: lax.top_k(x, 4), 2),
    ("sort", lambda x, y: lax.sort((x, y), 1), 2),
    *((f.__name__, lambda x, y, f=f: f(x, 1), 2) for f in (lax.cumsum, lax.cumprod, lax.cummax)),
    *((f.__name__, lambda x, y, f=f: f(x, 0), 2) for f in (lax.cummin, lax.cumlogsumexp)),
    ("reduce_window_sum", pool(lax.add, 0.0), 2),
    ("reduce_window_max", pool(lax.max, -jnp.inf), 2),
    ("reduce_window_min", pool(lax.min, jnp.inf), 2),
    ("select_and_scatter_add", gradient(pool(lax.max, -jnp.inf)), 2),
    ("dot_general", lambda x, y: jnp.einsum("bqd,bkd->bqk", x, y), 3),
    ("dot_general", lambda x, y: jnp.einsum("bqd,bqe->de", x, y), 3),
    ("ragged_dot_general", ragged, 1),
    ("ragged_dot_general", gradient(ragged, 1), 1),
    ("conv_general_dilated", convolve, 2),
    ("conv_general_dilated", lambda x, y: convolve(x, y, 2), 1),
    ("conv_general_dilated", gradient(convolve, 1), 2),
    ("conv_general_dilated", gradient(lambda x, y: convolve(x, y, 4), 1), 1),
    ("gather", lambda x, y: jnp.take_along_axis(x, integers(y[..., :2], 3), 2), 3),
    ("gather", lambda x, y: x[integers(y[..., 0])], 3),
    ("gather", lambda x, y: jnp.take(x, integers(y[0, 0]), 0, fill_value=7), 3),
    ("gather", lambda x, y: x[integers(y[0, 0]), 1:3, integers(y[1, 0])], 2),
    ("scatter-add", lambda x, y: x.at[integers(y[:, 0, 0])].add(y), 3),
    ("scatter-add", lambda x, y: x.at[integers(y[:, 0, 0])].add(y, mode="clip"), 3),
    ("scatter-add", lambda x, y: lax.scatter_add(x, integers(y[:, 0, :1]), y[:, 0], ADD), 3),
    *(
        (
            "scatter-add",
            gradient(lambda x, y, mode=mode: picked(x, integers(y[..., :1], 3), mode)),
            3,
        )
        for mode in ("fill", "clip")
    ),
    ("scatter-max", lambda x, y: x.at[integers(y[:, 0, 0], 3)].max(y), 2),
    ("scatter-min", lambda x, y: x.at[integers(y[:, 0, 0], 3)].min(y), 2),
    ("scatter", lambda x, y: x.at[jnp.array([4, 1])].set(y[:2]), 2),
    *(
        ("random_bits", lambda x, y, t=t: jax.random.bits(keys(x)[0], SHAPE, t), 3)
        for t in ("uint8", "uint16", "uint32", "uint64")
    ),
    ("random_bits", lambda x, y: jax.vmap(lambda k: jax.random.bits(k, (4, 3)))(keys(x)), 3),
    ("random_bits", lambda x, y: jax.random.bits(jax.random.key(0, impl="rbg"), SHAPE), 0),
    ("random_unwrap", lambda x, y: jax.random.key_data(keys(x)), 1),
    ("threefry2x32", lambda x, y: threefry2x32_p.bind(*[integers(x).astype("uint32")] * 4), 3),
    ("optimization_barrier", lambda x, y: lax.optimization_barrier(x), 3),
]


def last_step(name, function, arrays):
    """The step, and its operands."""
    graph = from_jaxpr(jax.make_jaxpr(function)(*arrays))
    if not (steps := [step for step in graph.steps if step.name == name]):
        pytest.skip(f"this JAX writes it without {name}")
    operands = evaluate(Graph(graph.inputs, graph.steps, steps[-1].inputs), *arrays)
    return steps[-1], dict(zip(steps[-1].inputs, operands, strict=True))


def all_ways(step):
    """Also for an axis that is two runs."""
    found = {}
    for value in (*step.inputs, *step.outputs):
        for axis, size in enumerate(value.shape):
            for outer in (1, 2):
                if size % outer == 0 and (length := size // outer) > 1:
                    found[way_through(step, value, Place(axis, outer), length), length] = None
    return [(way, length) for way, length in found if way]


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("name", "function", "count"), CASES, ids=[case[0] for case in CASES])
@examples(quick=1, full=2)
@given(seed=st.integers(0, 999), size=st.sampled_from([2, 1, 4]))
def test_tiles_give_the_whole(name, function, count, seed, size):
    with jax.enable_x64(True):
        step, known = last_step(name, function, normal(SHAPE, SHAPE, dtype=float, seed=seed))
        graph = Graph(operands_from_outside([step]), [step], step.outputs)
        ways, mesh = all_ways(step), jax.sharding.get_abstract_mesh()

        def in_each_way(*operands):
            return [
                loops.run(Stages(graph, {step: way}), loops.Tiles(n, min(size, n), mesh), *operands)
                for way, n in ways
            ]

        whole = [*bind(step, *(known[value] for value in step.inputs))]
        assert_close(
            jax.jit(in_each_way)(*map(known.get, graph.inputs)), [whole] * len(ways), 1e-14
        )
    first = step.inputs[0] if step.inputs and not step.rule.makes_axes else step.outputs[0]
    places = (Place(axis) for axis in range(len(first.shape)))
    assert sum(bool(way_through(step, first, p, first.shape[p.axis])) for p in places) == count


def test_each_rule_has_a_case():
    """Elementwise primitives share one rule."""
    like_mul = RULES["mul"].labels, RULES["mul"].pinned, False
    special = {
        name
        for name, rule in RULES.items()
        if rule.pinned and ((rule.labels, rule.pinned, rule.makes_axes) != like_mul or rule.total)
    }
    assert special <= {name for name, *_ in CASES}


def test_a_total_is_kept_in_float32():
    rows = jnp.ones((4096, 2), jnp.bfloat16)
    step, _ = last_step("dot_general", lambda x, y: jnp.einsum("ri,rj", x, y), (rows, rows))
    way = way_through(step, step.inputs[0], Place(0), 4096)
    assert way.outputs == (Total.SUM,) and step.kind is Kind.PRODUCT
    stages = Stages(Graph(step.inputs, [step], step.outputs), {step: way})
    (total,) = loops.run(stages, loops.Tiles(4096, 1, jax.sharding.get_abstract_mesh()), rows, rows)
    assert (total == 4096).all()  # In bfloat16 it would stop at 256.


@settings(max_examples=10)
@given(st.lists(st.integers(2**11, 2**20), min_size=3, max_size=3), st.data())
def test_the_index_of_a_draw_with_over_32_bits(shape, data):
    index = [data.draw(st.integers(0, size - 1)) for size in shape]
    high, low = bits._flat_index(shape, [np.array([each]) for each in index])
    assert high.item() << 32 | low.item() == np.ravel_multi_index(index, shape)
