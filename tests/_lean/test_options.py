"""``options`` hold where the function was traced, though ``lean`` plans after they have closed."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._base import compat
from jaxops._base.options import preferences
from tests.helpers import normal
from tests.support.cudnn import as_if_installed, lowered
from tests.support.lean import equations, gradient_program, taking_plan

pytestmark = pytest.mark.usefixtures("quick_compile")
lean = functools.partial(jaxops.lean, recompute=1 / 3)


@pytest.fixture(autouse=True)
def _with_every_replacement():
    with as_if_installed(), taking_plan(-1):
        yield


def types(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


def attention(q, k, v, change=lambda scores: scores):
    weights = jax.nn.softmax(change(jnp.einsum("btnh,bsnh->bnts", q, k)))
    return jnp.einsum("bnts,bsnh->btnh", weights, v).astype("float32").sum()


QKV = types(*[(2, 256, 4, 16)] * 3)


def scanned(loss):
    def body(total, args):
        return total + loss(*args), None

    return lambda *args: jax.lax.scan(body, 0.0, [jnp.stack([a, -a]) for a in args])[0]


def mapped(loss):
    return lambda first, *args: jax.vmap(lambda a: loss(a, *args))(first[None]).sum()


PLACES = {
    "inside lean": lambda scope, loss: lean(scope(loss)),
    "around lean, under jit": lambda scope, loss: jax.jit(scope(lean(loss))),
    "around an inner jit": lambda scope, loss: lean(scope(jax.jit(loss))),
    "inside an inner jit": lambda scope, loss: lean(jax.jit(scope(loss))),
    "around a scan": lambda scope, loss: lean(scope(scanned(loss))),
    "around lean and a scan": lambda scope, loss: jax.jit(scope(lean(scanned(loss)))),
    "inside a scan": lambda scope, loss: lean(scanned(scope(loss))),
    "under vmap": lambda scope, loss: mapped(lean(scope(loss))),
}


def text(function, args):
    return lowered(jax.grad(function, range(len(args))), args)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("place", PLACES)
def test_xla_turns_the_kernels_off(place, gpu_compiler):
    assert "fmha" in text(PLACES[place](jaxops.options(), attention), QKV)
    assert "fmha" not in text(PLACES[place](jaxops.options(implementation="xla"), attention), QKV)


def test_a_scope_covers_just_its_own_code(gpu_compiler):
    def loss(q, k, v):
        return jaxops.options(implementation="xla")(attention)(q, k, v) + attention(k, q, v)

    assert text(lean(loss), QKV).count("fmhaSoftmaxBackward") == 1


def test_xla_for_a_part_of_what_is_replaced_is_enough(gpu_compiler):
    scale = jaxops.options(implementation="xla")(lambda scores: scores / 4)
    assert "fmha" not in text(lean(functools.partial(attention, change=scale)), QKV)


@pytest.mark.parametrize("implementation", [None, "cudnn"])
@pytest.mark.parametrize(
    ("change", "is_causal"),
    [
        (lambda s: jnp.where(jnp.tri(256, dtype=bool), s, -1e30), True),
        (lambda s: jnp.where(jnp.arange(256) < 200, s, -1e30), False),
        (lambda s: s + jnp.eye(256, dtype=s.dtype), False),
    ],
    ids=["causal", "mask", "bias"],
)
def test_cudnn_never_gets_a_bias_or_mask(change, is_causal, implementation, gpu_compiler):
    loss = jaxops.options(implementation=implementation)(
        functools.partial(attention, change=change)
    )
    found = text(lean(loss), QKV)
    assert ("fmha" in found) == is_causal and "fmhaScaleBias" not in found


def pool(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def test_a_residual_holds_too():
    function = lean(jaxops.options(residual="input")(pool))
    program = gradient_program(function, *normal((2, 8, 8, 4)))
    scopes = {scope for equation in equations(program) for scope in compat.scopes(equation)}
    assert {scope for scope in scopes if "max_pool" in scope} == {"jaxops.max_pool[input]"}


def test_a_custom_derivative_is_traced_under_the_scope():
    seen = set()

    @jax.custom_jvp
    def identity(x):
        return x

    @identity.defjvp
    def _(primals, tangents):
        seen.add(preferences())
        return primals[0], tangents[0]

    inner = jaxops.options(residual="input")(identity)
    jax.grad(jax.jit(jaxops.options(implementation="xla")(lean(inner))))(1.0)
    assert seen == {("input", "xla")}
