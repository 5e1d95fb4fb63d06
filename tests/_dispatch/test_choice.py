import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._base.options import parse_implementation
from jaxops._dispatch.choice import Request, choose
from jaxops._dispatch.devices import Device, describe
from jaxops._dispatch.problem import Problem
from jaxops._report import compiler
from jaxops._report.compiler import devices, lower_for
from jaxops.pallas.tiling import Work
from jaxops.vjp.core.record import OPS

X = jax.ShapeDtypeStruct((16, 256), jnp.float32)


def gradient(**choices):
    return jax.grad(lambda x: jaxops.tanh(x, **choices).sum())


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.jacrev])
def test_pallas_on_a_cpu_says_what_to_use_instead(transform):
    message = "jaxops.tanh: implementation='pallas' needs an NVIDIA GPU; .* cpu.*'xla'.*'interpret'"
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match=message):
        transform(functools.partial(jaxops.tanh, implementation="pallas"))(jnp.ones(256))


def test_a_scope_uses_the_kernel_on_a_gpu_and_xla_on_a_cpu(gpu_compiler):
    with jaxops.options(implementation="pallas"):
        assert "mosaic_gpu" in lower_for("h100", gradient(), X).as_text()
        assert "mosaic_gpu" not in lower_for("cpu", gradient(), X).as_text()


def test_float64_is_refused_by_name_and_falls_back_in_a_scope(gpu_compiler):
    with jax.enable_x64():
        wide = X.update(dtype=jnp.float64)
        with pytest.raises(ValueError, match="serves float32, bfloat16 and float16; got float64"):
            lower_for("h100", gradient(implementation="pallas"), wide)
        with jaxops.options(implementation="pallas"):
            assert "mosaic_gpu" not in lower_for("h100", gradient(), wide).as_text()


def test_symbolic_shapes_are_refused():
    symbolic = X.update(shape=jax.export.symbolic_shape("batch, 256"))
    with pytest.raises(ValueError, match=r"needs static shapes; got \(batch, 256\)"):
        jax.export.export(jax.jit(gradient(implementation="interpret")))(symbolic)


LARGE = jax.ShapeDtypeStruct((2048, 4096), jnp.bfloat16)


def softmax_gradient(**options):
    return jax.grad(lambda x: jnp.square(jaxops.softmax(x, **options)).sum())


@pytest.mark.parametrize(
    ("target", "function", "x", "expected"),
    [
        ("h100", softmax_gradient(), LARGE, True),
        ("h100", softmax_gradient(), X, False),
        ("h100", softmax_gradient(axis=0), LARGE, False),
        ("h100", softmax_gradient(implementation="xla"), LARGE, False),
        ("h100", gradient(), LARGE, False),
        ("h100", jaxops.softmax, LARGE, False),
        ("a100", softmax_gradient(), LARGE, False),
        ("cpu", softmax_gradient(), LARGE, False),
    ],
    ids=["rows", "small", "transposed", "off", "elementwise", "undifferentiated", "a100", "cpu"],
)
def test_the_default_takes_a_kernel_only_where_it_pays(target, function, x, expected, gpu_compiler):
    assert ("mosaic_gpu" in lower_for(target, function, x).as_text()) == expected


def test_a_scope_turns_the_kernels_off(gpu_compiler):
    with jaxops.options(implementation="xla"):
        assert "mosaic_gpu" not in lower_for("h100", softmax_gradient(), LARGE).as_text()


@pytest.mark.parametrize("told", ["default device", "mesh", "single device"])
def test_an_a100_never_gets_a_kernel(told, gpu_compiler):
    """Compiling Hopper code for it would abort the process."""
    (device,) = devices("a100")

    def compile_(function):
        if told == "default device":
            return lower_for("a100", function, LARGE).compile()
        sharding = jax.sharding.SingleDeviceSharding(device)
        if told == "mesh":
            sharding = jax.NamedSharding(jax.sharding.Mesh([device], "x"), jax.P())
        return jax.jit(function).lower(LARGE.update(sharding=sharding)).compile()

    with pytest.raises(ValueError, match=r"needs compute capability 9\.0 or more; got NVIDIA A100"):
        compile_(softmax_gradient(implementation="pallas"))
    if jax.default_backend() == "cpu":
        with jaxops.options(implementation="pallas"):
            assert "mosaic_gpu" not in compile_(softmax_gradient()).as_text()


@pytest.mark.parametrize(
    ("shape", "axis", "reason"),
    [((256, 256), (), "an axis to reduce over"), ((2**31, 2), -1, r"fewer than 2\*\*31 rows")],
)
def test_other_refusals_say_why_and_a_scope_falls_back(shape, axis, reason, gpu_compiler):
    x = X.update(shape=shape)
    with pytest.raises(ValueError, match=f"jaxops.softmax: implementation='pallas' needs {reason}"):
        lower_for("h100", softmax_gradient(axis=axis, implementation="pallas"), x)
    with jaxops.options(implementation="pallas"):
        assert "mosaic_gpu" not in lower_for("h100", softmax_gradient(axis=axis), x).as_text()


def test_a_desktop_blackwell_has_the_shared_memory_for_a_kernel(gpu_compiler, monkeypatch):
    h100 = compiler.GPUS["h100"]
    text = h100.description.replace("major: 9", "major: 12").replace("H100 80GB HBM3", "RTX")
    card = h100._replace(description=text.replace("232448", "101376"))
    monkeypatch.setitem(compiler.GPUS, "sm120", card)
    # Only lowered: on JAX 0.10 Mosaic keeps the first architecture it compiles for in a process.
    lowered = lower_for("sm120", softmax_gradient(), LARGE.update(shape=(256, 65536)))
    assert "mosaic_gpu" in lowered.as_text()
    request = Request("softmax", OPS["softmax"].gpu_kernels, describe(devices("sm120")[0]))
    assert choose(request, "backward", ROWS).config.shared_memory_bytes < 101376


WORK = Work(4096, 4096, 4, (4, 4))
ROWS = Problem((4096, 4096), np.dtype("float32"), row_width=4096, work=WORK)
H100, A100, CPU = Device("H100", True, 90), Device("A100", True, 80), Device("cpu")


@pytest.mark.parametrize(
    ("op", "stage", "problem", "device", "preferred", "expected"),
    [
        ("softmax", "backward", ROWS, H100, None, ("pallas", False)),
        ("softmax", "forward", ROWS, H100, None, ("xla", False)),
        (
            "softmax",
            "backward",
            ROWS._replace(work=WORK._replace(rows=8)),
            H100,
            None,
            ("xla", False),
        ),
        ("softmax", "backward", ROWS._replace(work=None), H100, None, ("xla", False)),
        (
            "softmax",
            "backward",
            ROWS._replace(dtype=np.dtype("float64")),
            H100,
            None,
            ("xla", False),
        ),
        ("softmax", "backward", ROWS, A100, "pallas", ("xla", False)),
        ("softmax", "backward", ROWS, A100, "triton", ("triton", False)),
        ("rms_norm", "forward", ROWS, A100, "triton", ("xla", False)),
        ("relu", "backward", ROWS, H100, None, ("xla", False)),
        ("relu", "backward", ROWS, H100, "pallas", ("pallas", False)),
        ("relu", "backward", ROWS, CPU, "interpret", ("pallas", True)),
        ("rms_norm", "forward", ROWS, CPU, "interpret", ("xla", False)),
        ("conv", "backward", ROWS, H100, "pallas", ("xla", False)),
    ],
)
def test_the_choice_needs_no_device_and_no_trace(op, stage, problem, device, preferred, expected):
    request = Request(op, OPS[op].gpu_kernels, device, parse_implementation(preferred))
    choice = choose(request, stage, problem)
    assert (choice.backend, choice.interpret) == expected
