"""The frameworks' own models give the same gradients, state and random streams under ``lean``."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.helpers import matrix_cell, normal
from tests.support.lean import assert_close, taking_plan

pytestmark = pytest.mark.usefixtures("quick_compile")
allowances = pytest.mark.parametrize("recompute", [0, 0.34])


@pytest.fixture(autouse=True)
def _in_float64_with_the_last_plan():
    with jax.enable_x64(True), taking_plan(-1):
        yield


def assert_flat_close(ours, stock):
    """A bias before a norm has a gradient of 0, so each array is judged beside all the others."""
    assert jax.tree.structure(ours) == jax.tree.structure(stock)
    flat = (jnp.concatenate([x.ravel() for x in jax.tree.leaves(t)]) for t in (ours, stock))
    assert_close(*flat, 1e-10)


def assert_same_step(loss, *args, recompute):
    functions = jaxops.lean(loss, recompute=recompute), loss
    assert_flat_close(*(jax.jit(jax.value_and_grad(f, has_aux=True))(*args) for f in functions))


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", reason="needs the extra flax")


def nnx_model(nnx):
    options = {"rngs": nnx.Rngs(0), "param_dtype": float}
    return nnx.Sequential(
        nnx.Linear(16, 16, **options),
        nnx.BatchNorm(16, **options),
        nnx.gelu,
        nnx.Dropout(0.2, rngs=nnx.Rngs(1)),
        # Without dropout, Flax calls JAX's attention, whose softmax is in float32.
        nnx.MultiHeadAttention(
            2, 16, decode=False, dropout_rate=0.1, deterministic=False, **options
        ),
        nnx.LoRALinear(16, 16, lora_rank=2, lora_param_dtype=float, **options),
    )


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    "way", ["nnx.jit", "eager", "LoRA", "jitted loss", "keyword", "rngs argument", "shared"]
)
def test_nnx_modules_are_updated(nnx, way):
    (x,) = normal((8, 40, 16), dtype=float)

    def train(wrap):
        def loss(model, x, rngs=None, twin=None):
            noise = 0 if rngs is None else rngs.normal(x.shape)
            return (model((x if twin is None else twin(x)) + noise) ** 2).mean()

        chosen = wrap(nnx.jit(loss) if way == "jitted loss" else loss)
        call = {
            "keyword": lambda model, rngs: chosen(x=x, model=model),
            "rngs argument": lambda model, rngs: chosen(model, x, rngs),
            "shared": lambda model, rngs: chosen(model, x, twin=model.layers[1]),
        }.get(way, lambda model, rngs: chosen(model, x))
        trained = nnx.DiffState(0, nnx.LoRAParam if way == "LoRA" else nnx.Param)
        step = nnx.value_and_grad(call, argnums=trained)
        step = step if way == "eager" else nnx.jit(step)
        model, rngs = nnx_model(nnx), nnx.Rngs(2)
        steps = [step(model, rngs) for _ in range(2)]
        return steps, nnx.state((model, rngs), (nnx.BatchStat, nnx.RngCount))

    assert_flat_close(train(jaxops.lean(recompute=0.34)), train(lambda f: f))


def test_an_nnx_module_that_is_closed_over_is_still_updated(nnx):
    (x,) = normal((8, 40, 16), dtype=float)

    def train(wrap):
        step = nnx.jit(nnx.grad(lambda model: wrap(lambda: (model(x) ** 2).mean())()))
        return step(model := nnx_model(nnx)), nnx.state(model, (nnx.BatchStat, nnx.RngCount))

    with pytest.warns(UserWarning, match="runs unchanged"):
        assert_flat_close(train(jaxops.lean), train(lambda f: f))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("way", ["split state", "merged outside", "a teacher", "a plain model"])
def test_nnx_variables_of_an_outer_trace_are_only_read(nnx, way):
    (x,) = normal((8, 40, 16), dtype=float)

    def train(wrap):
        @nnx.jit
        def step(model, teacher):
            teacher.eval()
            graph, parameters, rest = nnx.split(teacher, nnx.LoRAParam, ...)
            error = wrap(lambda model, teacher: ((model(x) - teacher(2 * x)) ** 2).mean())
            if way == "split state":
                loss = wrap(lambda *state: (nnx.merge(graph, *state, copy=True)(x) ** 2).mean())
                return jax.grad(loss)(parameters, rest)
            if way == "merged outside":
                return jax.grad(lambda p: error(nnx.merge(graph, p, rest), teacher))(parameters)
            if way == "a plain model":
                return jax.grad(error)(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), teacher)
            return nnx.grad(lambda model: error(model, teacher))(model)

        gradients = step(model := nnx_model(nnx), nnx_model(nnx))
        return gradients, nnx.state(model, (nnx.BatchStat, nnx.RngCount))

    assert_flat_close(train(jaxops.lean), train(lambda f: f))


def test_an_nnx_method_updates_its_module_and_sees_a_dict_in_its_order(nnx):
    class Model(nnx.BatchNorm):
        def loss(self, batch):
            first, second = batch.values()
            return (self(first) ** 2 * second).mean()

    def train(wrap):
        batch = dict(zip("ba", normal((8, 4), (8, 4)), strict=True))
        model = Model(4, rngs=nnx.Rngs(0))
        return nnx.grad(lambda model: wrap(model.loss)(batch))(model), model.mean[...]

    assert_close(train(jaxops.lean), train(lambda f: f), 1e-5)


def test_a_dict_of_nnx_modules_keeps_its_order(nnx):
    def chain(stages, x):
        for stage in stages["inner"].values():
            x = jnp.tanh(stage(x))
        return x.sum()

    def gradients(wrap):
        def loss(model):
            stages = {"inner": dict(zip(("first", "after"), model.layers, strict=True))}
            return wrap(chain)(stages, jnp.eye(4))

        layers = [nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2)]
        return nnx.jit(nnx.grad(loss))(nnx.Sequential(*layers))

    assert_close(gradients(jaxops.lean), gradients(lambda f: f), 1e-5)


@pytest.mark.parametrize("closure_updates_too", [False, True])
def test_an_nnx_module_that_is_passed_and_closed_over_has_one_state(nnx, closure_updates_too):
    (x,) = normal((8, 4), dtype=float)

    def train(wrap):
        def loss(model):
            def block(norm):
                trained = norm(x).sum()
                return trained + (model(x, use_running_average=not closure_updates_too) ** 3).sum()

            return wrap(block)(model)

        model = nnx.BatchNorm(4, momentum=0.5, param_dtype=float, rngs=nnx.Rngs(0))
        return nnx.jit(nnx.value_and_grad(loss))(model), model.mean[...]

    assert_flat_close(train(jaxops.lean), train(lambda f: f))


def test_an_nnx_module_is_updated_once_if_the_function_runs_unchanged(nnx):
    def loss(model, x):
        y = model(x)
        return (y**3).sum() if x[0, 0] > 0 else 0.0

    def train(wrap):
        model, (x,) = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0)), normal((8, 4))
        return nnx.grad(wrap(loss))(model, x), model.mean[...]

    with pytest.warns(UserWarning, match="runs unchanged"):
        assert_close(train(jaxops.lean), train(lambda f: f), 0)


def test_nnx_sows(nnx):
    def loss(model, x):
        model.sow(nnx.Intermediate, "seen", y := model(x))
        return (y**2).mean()

    model, (x,) = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), normal((2, 4))
    nnx.grad(jaxops.lean(loss))(model, x)
    assert_close(model.seen[0], model(x), 1e-6)


@pytest.mark.one_in(2)
@allowances
def test_linen(recompute):
    nn = pytest.importorskip("flax.linen", reason="needs the extra flax")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.relu(nn.BatchNorm(False)(nn.Conv(8, (3, 3))(x))), (2, 2), (2, 2))
            x = nn.Dropout(0.1, deterministic=False)(x.reshape(len(x), -1, 8))
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
            cell = nn.GRUCell(8, param_dtype=float)
            return (nn.RNN(cell)(x) ** 2).mean()

    (x,) = normal((8, 16, 16, 3), dtype=float)
    variables = jax.tree.map(lambda a: a.astype(float), jax.jit(Model().init)(jax.random.key(0), x))

    def loss(parameters, key):
        given = variables | {"params": parameters}
        return Model().apply(given, x, rngs={"dropout": key}, mutable=["batch_stats"])

    assert_same_step(loss, variables["params"], jax.random.key(1), recompute=recompute)


@pytest.mark.parametrize(
    ("name", "recompute"),
    [
        matrix_cell(name, share, id=f"{name}-{share}", quick=(name, share) == ("two stages", 0.34))
        for name in ("two stages", "ResNet50", "MobileNetV1")
        for share in (0, 0.34)
    ],
)
def test_haiku(name, recompute):
    hk = pytest.importorskip("haiku", reason="needs the extra haiku")

    @hk.without_apply_rng
    @hk.transform_with_state
    def model(x):
        if name != "two stages":
            return jnp.tanh(getattr(hk.nets, name)(num_classes=4)(x, is_training=True) + 1).mean()
        for stride in (1, 2):
            x = hk.nets.ResNet.BlockV1(16, stride, True, {"decay_rate": 0.9}, True)(x, True, False)
        return (hk.max_pool(x, 2, 2, "SAME") ** 2).mean()

    (x,) = normal((2, 64, 64, 3), dtype=float)
    parameters, state = jax.jit(model.init)(jax.random.key(0), x)
    # Haiku starts some scales at 0, which would hide most of the gradient.
    parameters = jax.tree.map(lambda a: a + 0.1 * jnp.cos(jnp.arange(a.shape[-1])), parameters)
    assert_same_step(model.apply, parameters, state, x, recompute=recompute)


@pytest.mark.full
@allowances
def test_equinox(recompute):
    eqx = pytest.importorskip("equinox", reason="needs the extra examples")
    key, (x,) = jax.random.key(0), normal((4, 3, 16, 16), dtype=float)
    model = (
        eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(3, 8, 3, padding=1, key=key),
                eqx.nn.BatchNorm(8, "batch", mode="batch"),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.MaxPool2d(2, 2),
                eqx.nn.Dropout(0.1),
            ]
        ),
        eqx.nn.MultiheadAttention(2, 8, key=key),
        eqx.nn.MLP(8, 1, 32, 2, jax.nn.gelu, key=key),
    )

    def one_image(model, state, x, key):
        x, state = model[0](x, state, key=key)
        tokens = x.reshape(8, -1).T
        return jax.vmap(model[2])(model[1](tokens, tokens, tokens)), state

    def loss(model, state):
        axes = {"in_axes": (None, None, 0, 0), "out_axes": (0, None), "axis_name": "batch"}
        out, state = jax.vmap(one_image, **axes)(model, state, x, jax.random.split(key, len(x)))
        return (out**2).mean(), state

    steps = (
        eqx.filter_jit(eqx.filter_value_and_grad(f, has_aux=True))(model, eqx.nn.State(model))
        for f in (jaxops.lean(loss, recompute=recompute), loss)
    )
    assert_flat_close(*steps)
