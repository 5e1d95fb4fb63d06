"""What works through ``jax.jit`` works through ``lean``, and gives the same result."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify, jet, sparse

import jaxops
from tests.helpers import normal
from tests.support.lean import assert_close, each_flag, results, taking_plan, with_flag
from tests.support.wide_programs import clipped_gradient

pytestmark = pytest.mark.usefixtures("quick_compile")
W, X, HIDDEN, KERNEL = normal((4, 4), (4,), (256, 8), (8, 1024))
LABELS = jnp.arange(256)


def loss(x):
    return (jnp.tanh(W @ x) ** 2).sum()


def linear(x):
    return (W + 4 * jnp.eye(4)) @ x


def head(kernel, labels=LABELS):
    return -jnp.take_along_axis(jax.nn.log_softmax(HIDDEN @ kernel), labels[:, None], 1).mean()


def with_ref(x):
    ref = jax.new_ref(jnp.zeros(4))
    ref[...] += jnp.sin(x)
    return loss(ref[...])


def in_context(context, function, x):
    def run(wrap):
        with context():
            return jax.value_and_grad(wrap(function))(x), jax.jit(jax.grad(wrap(function)))(x)

    return run


def transposed(function):
    return jax.linear_transpose(function, X)(X)


def in_scan(function):
    return lambda x: lax.scan(lambda x, _: (function(x), None), x, length=2)[0]


USES = {
    "a ref": lambda wrap: jax.jit(jax.value_and_grad(wrap(with_ref)))(X),
    "a ref in a scan": lambda wrap: jax.grad(wrap(in_scan(lambda x: with_ref(x * X))))(0.5),
    "transpose": lambda wrap: transposed(wrap(linear)),
    "transpose of jit": lambda wrap: transposed(jax.jit(wrap(linear))),
    "transpose of checkpoint": lambda wrap: transposed(jax.checkpoint(wrap(linear))),
    "gmres": lambda wrap: jax.grad(lambda b: jax.scipy.sparse.linalg.gmres(wrap(linear), b)[0][0])(
        X
    ),
    "jet": lambda wrap: jet.jet(wrap(loss), (X,), ([X, X],)),
    "sparsify": lambda wrap: sparse.sparsify(wrap(lambda m: m @ X))(sparse.BCOO.fromdense(W)),
    "a tangent": lambda wrap: jax.grad(lambda x: jax.jvp(loss, (x,), (wrap(linear)(x),))[1])(X),
    "checking_leaks": in_context(jax.checking_leaks, head, KERNEL),
    "debug_nans": in_context(functools.partial(jax.debug_nans, True), head, KERNEL),
    "disable_jit": in_context(jax.disable_jit, loss, X),
    "strict promotion": in_context(lambda: jax.numpy_dtype_promotion("strict"), head, KERNEL),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", USES)
def test_each_use(name):
    assert_close(USES[name](jaxops.lean), USES[name](jax.jit), 2e-5)


def test_flax_s_float8_dtypes():
    nn = pytest.importorskip("flax.linen", reason="needs the extra flax")
    layer = nn.Dense(4, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    name, dtype = nn.fp8_ops.OVERWRITE_WITH_GRADIENT, nn.fp8_ops.fp32_max_grad

    def function(variables):
        scales = jax.tree.map(lambda a: lax.convert_element_type(a, dtype), variables[name])
        return (in_scan(functools.partial(layer.apply, variables | {name: scales}))(W) ** 2).sum()

    variables = layer.init(jax.random.key(0), W)
    ours, stock = (jax.jit(jax.grad(f))(variables) for f in (jaxops.lean(function), function))
    assert_close(ours, stock, 1e-5)


CHECKED = {
    "an index": (lambda x: x[jnp.array(7)], X, checkify.index_checks, "out-of-bounds"),
    "a label": (lambda k: head(k, 5 * LABELS), KERNEL, checkify.index_checks, "out-of-bounds"),
    "NaN": (lambda x: jnp.log(x - 9).sum(), X, checkify.nan_checks, "nan generated"),
    "a division": (lambda x: (x / (0 * x)).sum(), X, checkify.div_checks, "division by zero"),
}


@pytest.mark.parametrize("transform", [jax.jit, jax.value_and_grad])
@pytest.mark.parametrize("name", CHECKED)
def test_checkify_s_automatic_checks_fail(name, transform):
    function, x, checks, message = CHECKED[name]
    for each in (function, transform(jaxops.lean(function))):
        assert message in checkify.checkify(each, checks)(x)[0].get()


def attention(x):
    """Its length is no multiple of a block."""
    scores = jnp.where(jnp.tri(len(x), k=-1, dtype=bool), x @ x.T, -1e9)
    return (jax.nn.softmax(scores) @ x).sum()


def one_hot_head(kernel):
    """Some labels are out of range, which is no fault here."""
    return (jax.nn.one_hot(5 * LABELS - 9, 1024) * jax.nn.log_softmax(HIDDEN @ kernel)).sum()


def pool(x):
    return lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (3, 3), (2, 2), "SAME").sum()


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("function", "x"),
    [(head, KERNEL), (one_hot_head, KERNEL), (attention, KERNEL.T[:601] / 3), (pool, KERNEL)],
)
def test_checkify_finds_no_fault_in_what_lean_puts_in(function, x):
    step = jax.value_and_grad(jaxops.lean(function, recompute=0.34))
    with taking_plan(-1):
        error, found = jax.jit(checkify.checkify(step, checkify.all_checks))(x)
    assert error.get() is None
    assert_close(found, jax.value_and_grad(function)(x), 2e-5)


def test_a_dict_in_the_result_keeps_its_order():
    def function(x):
        result = jaxops.lean(lambda x: {"z": x, "a": loss(x), "m": 1})(x)
        assert [*result] == ["z", "a", "m"]
        return result["a"]

    assert_close(jax.grad(function)(X), jax.grad(loss)(X), 1e-6)


@pytest.mark.full
@each_flag
def test_under_jax_s_next_defaults(flag):
    def function(hidden, kernel):
        def block(h):
            h = jax.checkpoint(lambda h: jax.nn.relu(h @ kernel[:, :8]))(clipped_gradient(h))
            return jaxops.gelu(jax.nn.softmax(h @ h.T / 8) @ h)

        logits = in_scan(block)(hidden) @ kernel
        return -(jax.nn.one_hot(LABELS, 1024) * jax.nn.log_softmax(logits)).sum()

    lean = jaxops.lean(function, recompute=0.34)
    with jax.enable_x64(True), taking_plan(-1):
        args = HIDDEN.astype(float), KERNEL.astype(float)
        with with_flag(flag):
            value, ours = jax.jit(lean)(*args), results(jax.jit(lean), *args)
        stock = results(function, *args)
    assert_close((value, ours), (stock[0], stock), 1e-10)
