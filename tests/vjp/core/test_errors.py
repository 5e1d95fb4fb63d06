import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
X, IMAGE, KERNEL = np.ones((2, 3)), np.ones((1, 4, 4, 2)), np.ones((3, 3, 2, 4))


@each_op
@pytest.mark.parametrize("argument", ["residual", "implementation"])
def test_an_unknown_choice_lists_the_known_ones(op, argument):
    subject = subject_for(op, **{argument: "typo"})
    first = next(iter(op.residuals)) if argument == "residual" else "xla"
    message = f"jaxops.{op.name}: {argument} must be one of '{first}'.*; got 'typo'"
    with pytest.raises(ValueError, match=message):
        subject.function(*subject.args)


@each_op
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: np.asarray(x, np.complex64), "must be real; got dtype complex64"),
        (lambda x: "text", "must be an array or a number; got str 'text'"),
        (lambda x: None, "must be an array or a number; got NoneType None"),
    ],
)
def test_data_that_is_not_real(op, spoil, message):
    subject = subject_for(op)
    args = [spoil(arg) if i == subject.floats[0] else arg for i, arg in enumerate(subject.args)]
    with pytest.raises(TypeError, match=rf"jaxops.{op.name}: \w+ {message}"):
        subject.function(*args)


GOOD = {
    "group_norm": {"x": X, "num_groups": 3},
    "gated": {"gate": X, "up": X},
    "activation_linear": {"x": X, "kernel": X.T, "activation": jaxops.relu},
    "gated_linear": {"gate": X, "up": X, "kernel": X.T, "activation": jnp.sin},
    "cross_entropy": {"logits": X, "labels": [0, 1]},
    "linear_cross_entropy": {"hidden": X, "kernel": X.T, "labels": [0, 1]},
    "conv": {"x": IMAGE, "kernel": KERNEL},
    "max_pool": {"inputs": IMAGE, "window_shape": (2, 2)},
    "lsq_quantize": {"x": X, "scale": 1.0, "qmin": 0, "qmax": 7},
    "dropout": {"key": np.uint32([0, 0]), "x": X, "rate": 0.5},
    "masked_fill": {"x": X, "mask": X > 0, "value": 0.0},
    "value_mask": {"x": X, "mask": X, "value": 0.0},
}

# The op, the bad argument, its value, and how the message shows that value.
BAD = [
    ("relu", "residual", "indices", "'indices'"),
    ("relu", "x", [1.0], "list [1.0]"),
    ("gelu", "approximate", "tanh", "'tanh'"),
    ("celu", "alpha", 0.0, "0.0"),
    ("add", "y", np.ones(2), "shape (2,)"),
    ("multiply", "y", 1j, "dtype complex"),
    ("leaky_relu", "negative_slope", np.ones(4), "shape (4,)"),
    ("clip", "max", np.ones(4), "shape (4,)"),
    ("softmax", "axis", 2, "2"),
    ("softmax", "axis", (1, -1), "(1, -1)"),
    ("softmax", "axis", 1.0, "1.0"),
    ("softmax", "where", X, "dtype float"),
    ("log_softmax", "where", np.ones((4, 2, 3), bool), "shape (4, 2, 3)"),
    ("masked_fill", "mask", X, "dtype float"),
    ("masked_fill", "mask", np.ones(2, bool), "shape (2,)"),
    ("value_mask", "mask", np.ones(2), "shape (2,)"),
    ("dropout", "rate", 1.5, "1.5"),
    ("dropout", "rate", np.float32(-0.5), "-0.5"),
    ("dropout", "rate", np.nan, "nan"),
    ("dropout", "key", 0, "0"),
    ("lsq_quantize", "qmin", 8, "8"),
    ("lsq_quantize", "scale", 0.0, "0.0"),
    ("lsq_quantize", "scale", np.ones(2), "shape (2,)"),
    ("lsq_quantize", "rounding", "up", "'up'"),
    ("conv", "implementation", "pallas", "'pallas'"),
    ("conv", "x", np.ones((4, 2)), "shape (4, 2)"),
    ("conv", "kernel", np.ones((3, 3, 5, 4)), "shape (3, 3, 5, 4)"),
    ("conv", "kernel", np.ones((2, 4)), "shape (2, 4)"),
    ("conv", "bias", np.ones(3), "shape (3,)"),
    ("conv", "strides", 0, "0"),
    ("conv", "strides", (1, 1, 1), "(1, 1, 1)"),
    ("conv", "strides", 1.5, "1.5"),
    ("conv", "dilation", (1, 0), "0"),
    ("conv", "groups", 3, "3"),
    ("conv", "padding", "FULL", "'FULL'"),
    ("conv", "padding", [(1, 1)], "[(1, 1)]"),
    ("conv", "layout", "NCHW", "'NCHW'"),
    ("max_pool", "window_shape", 2, "2"),
    ("max_pool", "window_shape", (2, 0), "0"),
    ("max_pool", "strides", (0, 1), "0"),
    ("max_pool", "padding", 2, "(2, 2)"),
    ("max_pool", "padding", -1, "(-1, -1)"),
    ("layer_norm", "scale", np.ones(2), "shape (2,)"),
    ("layer_norm", "axis", -3, "-3"),
    ("rms_norm", "epsilon", -1.0, "-1.0"),
    ("rms_norm", "epsilon", np.ones(3), "shape (3,)"),
    ("group_norm", "num_groups", 2, "2"),
    ("group_norm", "num_groups", 0, "0"),
    ("batch_norm", "bias", np.ones(2), "shape (2,)"),
    ("batch_norm", "axis_name", "typo", "'typo'"),
    ("gated", "up", X.T, "shape (3, 2)"),
    ("gated", "activation", "silu", "'silu'"),
    ("gated", "activation", jnp.sum, "one that maps shape (2, 3) to ()"),
    ("activation_linear", "kernel", X, "shape (2, 3)"),
    ("activation_linear", "bias", np.ones(3), "shape (3,)"),
    ("gated_linear", "kernel", X, "shape (2, 3)"),
    ("cross_entropy", "labels", [0, 1, 2], "dtype int32 and shape (3,)"),
    ("cross_entropy", "labels", [0.0, 1.0], "dtype float32 and shape (2,)"),
    ("cross_entropy", "labels", [True, False], "dtype bool"),
    ("cross_entropy", "logits", 1.0, "shape ()"),
    ("cross_entropy", "label_smoothing", 1.5, "1.5"),
    ("cross_entropy", "z_loss", -1.0, "-1.0"),
    ("cross_entropy", "ignore_index", 0.5, "0.5"),
    ("linear_cross_entropy", "kernel", X, "shape (2, 3)"),
    ("linear_cross_entropy", "weights", np.ones(3), "shape (3,)"),
    ("linear_cross_entropy", "reduction", "average", "'average'"),
    ("linear_cross_entropy", "chunk_size", 0, "0"),
]


@pytest.mark.parametrize(("name", "argument", "value", "shown"), BAD)
def test_the_error_names_the_op_the_argument_and_the_value(name, argument, value, shown):
    message = f"jaxops.{name}: {argument} must be .+; got {re.escape(shown)}"
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(jaxops, name)(**GOOD.get(name, {"x": X}) | {argument: value})


def test_integers_have_no_negative_powers():
    with pytest.raises(TypeError, match=r"jaxops.power: exponent must be at least 0 .*; got -1"):
        jaxops.power(np.int32([2]), -1)
