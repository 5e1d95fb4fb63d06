"""Each drop-in layer against its namesake: parameters, outputs, gradients and state."""

import functools
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.testing._subject import assert_close
from tests.helpers import matrix_cell
from tests.layers.frameworks import (
    BUILD,
    KEY,
    OURS,
    STOCK,
    by_path,
    disturbed,
    each_framework,
    hk,
    linen,
    nnx,
    normal,
    push,
    step,
)

pytestmark = pytest.mark.usefixtures("quick_compile")
IMAGES, SERIES, BF16 = (3, 6, 5, 4), (3, 7, 4), jnp.bfloat16
MASK = np.arange(3 * 3 * 4 * 6).reshape(3, 3, 4, 6) % 3 > 0
ROWS = np.arange(np.prod(IMAGES)).reshape(IMAGES) % 5 > 0


class Case(NamedTuple):
    name: str
    options: dict
    shape: tuple = IMAGES
    call: dict = {}  # noqa: RUF012
    served: bool = True  # by a jaxops op, and otherwise by the stock code
    dtype: type = np.float32


def doubled_conv(*args, **kwargs):
    return 2 * jax.lax.conv_general_dilated(*args, **kwargs)


WINDOW, NORMS = {"kernel_size": (3, 3)}, ("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm")
FLAX = [
    Case("Conv", WINDOW),
    Case("Conv", WINDOW | {"strides": 2, "padding": [(1, 0), 2], "use_bias": False}, (6, 5, 4)),
    Case("Conv", {"kernel_size": (2, 3), "padding": "CIRCULAR", "kernel_dilation": (3, 1)}),
    Case("Conv", {"kernel_size": (2, 3), "padding": "REFLECT"}, (2, *IMAGES)),
    Case("Conv", {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}, SERIES),
    Case("Conv", {"kernel_size": (2, 1, 2), "feature_group_count": 2}, (2, *IMAGES)),
    Case("Conv", WINDOW | {"mask": MASK, "dtype": BF16}),
    Case("Conv", WINDOW | {"input_dilation": 2, "padding": 1}, served=False),
    Case("Conv", {"kernel_size": ()}, (3, 4), served=False),
    Case("Conv", WINDOW | {"precision": "highest"}, served=False),
    Case("Conv", WINDOW | {"conv_general_dilated": doubled_conv}, served=False),
    Case("Conv", WINDOW | {"param_dtype": jnp.complex64}, served=False),
    *(Case(name, {}) for name in NORMS),
    *(Case(name, {"dtype": BF16, "epsilon": 0.1}, dtype=BF16) for name in NORMS),
    *(Case(name, {}, call={"mask": ROWS}, served=False) for name in NORMS),
    Case("LayerNorm", {"use_scale": False}, dtype=BF16),
    Case("LayerNorm", {"param_dtype": BF16, "use_bias": False}, dtype=BF16),
    Case("LayerNorm", {"dtype": BF16}),
    Case("LayerNorm", {"reduction_axes": (1, 2, -1)}),
    Case("LayerNorm", {"reduction_axes": 1}, (3, 4, 4)),
    Case("RMSNorm", {"reduction_axes": (-1, 1), "feature_axes": 1}, (3, 4, 4)),
    Case("GroupNorm", {"num_groups": None, "group_size": 1}, SERIES),
    Case("GroupNorm", {"reduction_axes": (1, 2)}, SERIES, served=False),
    Case("BatchNorm", {"axis": 1, "momentum": 0.5, "use_bias": False}, (3, 4, 4)),
    Case("BatchNorm", {"use_running_average": True}, served=False),
    Case("BatchNorm", {"use_running_average": True, "dtype": BF16}, served=False),
    Case("BatchNorm", {"use_running_average": True, "use_scale": False}, served=False, dtype=BF16),
    Case("Dropout", {"rate": 0.3}),
    Case("Dropout", {"rate": 0.5}, dtype=BF16),
    Case("Dropout", {"rate": 0.3, "broadcast_dims": (1,)}, served=False),
    Case("Dropout", {"rate": 0.3, "deterministic": True}, served=False),
    *(Case("Dropout", {"rate": rate}, served=False) for rate in (0.0, 1.0)),
    Case("max_pool", {"window_shape": (3, 2), "strides": (2, 1), "padding": "SAME"}),
    Case("max_pool", {"window_shape": (3,), "padding": [(2, 1)]}, SERIES),
    Case("max_pool", {"window_shape": (2,), "padding": [(2, 0)]}, SERIES, served=False),
]
BOTH, TRAINING = {"create_scale": True, "create_offset": True}, {"is_training": True}
POOL = {"strides": (1, 2, 2, 1), "padding": "SAME"}
HAIKU = [
    Case("Conv1D", {"kernel_shape": 3, "padding": hk.pad.causal, "rate": 2}, SERIES),
    Case("Conv2D", {"kernel_shape": 3, "mask": MASK, "stride": 2}),
    Case("Conv2D", {"kernel_shape": (3, 2), "data_format": "NCHW", "feature_group_count": 2}),
    Case("Conv2D", {"kernel_shape": 2, "padding": (1, 0), "with_bias": False}, SERIES, dtype=BF16),
    Case("Conv2D", {"kernel_shape": 3}, call={"precision": "highest"}, served=False),
    Case("Conv3D", {"kernel_shape": 2, "padding": "valid"}, (2, *IMAGES)),
    Case("LayerNorm", BOTH | {"axis": -1}),
    Case("LayerNorm", BOTH | {"axis": slice(1, None), "param_axis": (1, 3), "eps": 0.1}),
    Case(
        "LayerNorm",
        BOTH | {"axis": 1, "create_scale": False},
        (3, 4, 4),
        {"scale": np.arange(1, 5, dtype=np.float32)},
    ),
    Case("RMSNorm", {"axis": -1}, dtype=BF16),
    Case("RMSNorm", {"axis": (1, 2), "param_axis": 1}),
    Case("RMSNorm", {"axis": -1, "create_scale": False}),
    Case("GroupNorm", {"groups": 2}),
    Case("GroupNorm", {"groups": 2, "data_format": "NCHW"}, served=False),
    Case("GroupNorm", {"groups": 2, "axis": (1, 3)}, served=False),
    Case("GroupNorm", {"groups": 2, "axis": (-3, -2, -1)}, served=False),
    Case("GroupNorm", {"groups": 2, "axis": slice(-3, None)}),
    Case("GroupNorm", {"groups": 2, "data_format": "NCHW"}, served=False, dtype=BF16),
    Case("BatchNorm", BOTH | {"decay_rate": 0.5, "axis": (0, -2)}, call=TRAINING),
    Case("dropout", {"rate": jnp.float32(0.3)}, dtype=BF16),
    Case("BatchNorm", BOTH | {"decay_rate": 0.9}, call=TRAINING),
    Case("BatchNorm", BOTH | {"decay_rate": 0.9, "data_format": "NCHW"}, call=TRAINING, dtype=BF16),
    Case("BatchNorm", BOTH | {"decay_rate": 0.5, "axis": (0, 2)}, call=TRAINING),
    Case(
        "BatchNorm",
        BOTH | {"decay_rate": 0.9},
        call={"is_training": False, "test_local_stats": True},
    ),
    Case("dropout", {"rate": 0.3}),
    Case("dropout", {"rate": 0.3, "broadcast_dims": (1,)}, served=False),
    Case("MaxPool", POOL | {"window_shape": (3, 3, 1)}),
    Case("MaxPool", {"window_shape": (2, 2), "strides": (2, 1), "padding": "VALID"}),
    Case("MaxPool", POOL | {"window_shape": 2, "strides": 2, "channel_axis": 1}),
    Case("MaxPool", POOL | {"window_shape": (2, 2, 2, 2)}, served=False),
    Case("max_pool", POOL | {"window_shape": 3, "strides": 2}),
]
FLAX_DEFAULTS = {
    "GroupNorm": {"num_groups": 2},
    "BatchNorm": {"use_running_average": False},
    "Dropout": {"deterministic": False},
}


def make(framework, module, case):
    kind, options = getattr(module, case.name), case.options
    if case.name == "dropout":
        return lambda x: kind(KEY, x=x, **options)
    if case.name == "max_pool":
        return (
            nnx.Sequential(functools.partial(kind, **options))
            if framework == "nnx"
            else functools.partial(kind, **options)
        )
    sizes = [6] * case.name.startswith("Conv")
    if framework != "haiku":
        options = FLAX_DEFAULTS.get(case.name, {}) | options
    if framework == "nnx":
        sizes, options = [4] * (case.name != "Dropout") + sizes, options | {"rngs": nnx.Rngs(0)}
    return kind(*sizes, **options)


def both_ways(framework, case, x, **hooks):
    makers = (functools.partial(make, framework, side[framework], case) for side in (OURS, STOCK))
    return [BUILD[framework](maker, x, case.call, **hooks) for maker in makers]


def assert_same(got, expected, tolerance):
    got, expected = by_path(got), by_path(expected)
    assert {k: v.dtype for k, v in got.items()} == {k: v.dtype for k, v in expected.items()}
    parts = (jax.tree.map(lambda a: (a.real, a.imag), tree) for tree in (got, expected))
    assert_close(*parts, "", tolerance)


@pytest.mark.one_in(4)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Casting complex")
@pytest.mark.parametrize(
    ("framework", "case"),
    [
        # The two Flax APIs share their logic, and take turns.
        matrix_cell(
            framework,
            case,
            id=f"{framework}-{case.name}-{number}",
            quick=framework in ("haiku", ("nnx", "linen")[number % 2]),
        )
        for framework, cases in {"nnx": FLAX, "linen": FLAX, "haiku": HAIKU}.items()
        for number, case in enumerate(cases)
    ],
)
def test_a_layer_is_its_namesake(framework, case):
    x = normal(case.shape, case.dtype)
    ours, stock = both_ways(framework, case, x)
    narrow = BF16 in (case.dtype, case.options.get("dtype"))
    # Stock layers round every step of a 16-bit formula.
    tolerance = 4 * float(jnp.finfo(BF16).eps) if narrow else 2e-5
    assert_same(ours.params, stock.params, 0)
    assert_same(ours.state, stock.state, tolerance)
    arguments = *disturbed((stock.params, stock.state)), x
    assert_same(step(ours)(*arguments), step(stock)(*arguments), tolerance)
    if case.served:
        assert_same(*(push(layer)(*arguments) for layer in (ours, stock)), tolerance)
    assert ("custom_vjp_call" in str(jax.make_jaxpr(ours.apply)(*arguments))) == case.served


@each_framework
@pytest.mark.parametrize("groups", [None, [[0, 1], [2, 3]]])
def test_batch_statistics_are_shared_along_a_named_axis(framework, groups):
    case = Case("BatchNorm", {"axis_name": "devices", "axis_index_groups": groups})
    if framework == "haiku":
        shared = {"cross_replica_axis": "devices", "cross_replica_axis_index_groups": groups}
        case = Case(case.name, BOTH | shared | {"decay_rate": 0.9}, call=TRAINING)
    x, results = normal((4, *IMAGES)), []
    for side in (OURS, STOCK):

        def on_device(x, side=side):
            built = BUILD[framework](lambda: make(framework, side[framework], case), x, case.call)
            return step(built)(built.params, built.state, x)

        # A vmap has no groups of devices.
        mapped = jax.pmap if groups else jax.vmap
        results.append(jax.jit(mapped(on_device, axis_name="devices"))(x))
    assert_same(*results, 2e-5)


@each_framework
def test_constructors_add_only_the_two_choices(framework):
    for name in {case.name for case in (HAIKU if framework == "haiku" else FLAX)}:
        kinds = (getattr(side[framework], name) for side in (OURS, STOCK))
        ours, stock = (
            {
                p.name: p.default
                for p in inspect.signature(
                    k.__init__ if inspect.isclass(k) else k
                ).parameters.values()
            }
            for k in kinds
        )
        assert (ours.pop("residual"), ours.pop("implementation")) == (None, None)
        assert list(ours.items()) == list(stock.items())


@each_framework
def test_the_choices_reach_the_op(framework):
    x, options = normal(IMAGES), {"axis": -1} if framework == "haiku" else {}

    def built(**chosen):
        case = Case("RMSNorm", options | chosen)
        return BUILD[framework](lambda: make(framework, OURS[framework], case), x, {})

    def saved(layer):
        y, pull_back, _ = jax.vjp(
            lambda x: layer.apply(layer.params, layer.state, x), x, has_aux=True
        )
        return y, [leaf for leaf in jax.tree.leaves(pull_back) if leaf.size == x.size]

    np.testing.assert_array_equal(saved(built())[1], [x])
    y, arrays = saved(built(residual="output"))
    np.testing.assert_array_equal(arrays, [y])
    plain = built(implementation="autodiff")
    assert "custom_vjp" not in str(jax.make_jaxpr(plain.apply)(plain.params, plain.state, x))
    with pytest.raises(ValueError, match=r"rms_norm: residual must be .* got 'mask'"):
        built(residual="mask")


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_mixed_precision_saves_no_wide_copy(framework, dtype):
    x, case = normal(IMAGES, BF16), Case("LayerNorm", {"dtype": dtype})
    layer = BUILD[framework](lambda: make(framework, OURS[framework], case), x, {})
    pull_back = jax.vjp(lambda params, x: layer.apply(params, layer.state, x)[0], layer.params, x)[
        1
    ]
    assert [leaf.dtype for leaf in jax.tree.leaves(pull_back) if leaf.size == x.size] == [BF16]


def test_partitioning_metadata_is_kept_and_served():
    names, x = (None, None, None, "model"), normal(IMAGES)
    start = linen.with_partitioning(linen.initializers.lecun_normal(), names)
    ours, stock = both_ways("linen", Case("Conv", WINDOW | {"kernel_init": start}), x)
    assert linen.get_partition_spec(ours.params)["Conv_1"]["kernel"] == jax.P(*names)
    assert_same(*(step(layer)(stock.params, stock.state, x) for layer in (ours, stock)), 2e-5)

    start = nnx.with_partitioning(nnx.initializers.lecun_normal(), names)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))):
        ours, stock = both_ways("nnx", Case("Conv", WINDOW | {"kernel_init": start}), x)
        assert ours.params["kernel"][...].sharding.spec == jax.P(*names)
        assert_same(*(step(layer)(stock.params, stock.state, x) for layer in (ours, stock)), 2e-5)


def test_eval_mode_reaches_the_layers():
    rngs, x = nnx.Rngs(0), normal((8, 4))
    model = nnx.Sequential(
        jaxops.nnx.BatchNorm(4, epsilon=0.0, rngs=rngs), jaxops.nnx.Dropout(0.5, rngs=rngs)
    )
    model.eval()
    np.testing.assert_array_equal(model(x), x)
