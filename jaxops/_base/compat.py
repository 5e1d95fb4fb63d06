"""What differs between JAX versions, and every use of a private JAX name.

Each private name is imported when it is first used, so one that moves breaks only what needs it.
"""

import contextlib
import functools
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr, dce_rules

# Importing jax.extend takes 25 ms and loads part of Pallas, so the ops do not wait for it.
if TYPE_CHECKING:
    from jax.extend.core import Primitive as Primitive
else:
    Primitive = type(jax.lax.add_p)

JAX_VERSION = jax.__version_info__[:2]
# Before that, a minimum or maximum in or beside a large reduction skips NaN on a CPU.
EXTREMA_KEEP_NAN = JAX_VERSION >= (0, 12)
# Before that, the CPU compiler drops barriers early, and stores parts of a long formula for reuse.
CPU_KEEPS_BARRIERS = JAX_VERSION >= (0, 11)
# Before that, a second derivative of a scan ignores the rule of a custom_jvp in its body.
SCAN_KEEPS_CUSTOM_JVP = JAX_VERSION >= (0, 12)

# These are used as ``compat.<name>``. Those of ``_INTERPRETERS`` are public from JAX 0.12.
_INTERPRETERS = "jax.interpreters" if JAX_VERSION >= (0, 12) else "jax._src.interpreters"
_MODULE_OF = {
    "ClosedJaxpr": "jax.extend.core",
    "Literal": "jax.extend.core",
    "ShardingTypeError": "jax._src.core",
    "backward_pass": f"{_INTERPRETERS}.ad",
    "batch_jaxpr2": "jax._src.interpreters.batching",
    "canonicalize_precision": "jax._src.lax.lax",
    "cache": "jax._src.util",
    "close_jaxpr": f"{_INTERPRETERS}.partial_eval",
    "convert_constvars_jaxpr": f"{_INTERPRETERS}.partial_eval",
    "jaxpr_as_fun": "jax.extend.core",
    "jvp_jaxpr": f"{_INTERPRETERS}.ad",
    "trace_state_clean": "jax._src.core",
    "unmapped_aval": "jax.extend.core",
    "weakref_lru_cache": "jax._src.util",
}


def _from_jax(name: str) -> Any:
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _from_jax(name)


def is_concrete_array(value: Any) -> bool:
    """Much faster than ``isinstance``. A false answer only leads callers to their slower check."""
    return type(value).__name__ == "ArrayImpl"


def lowering_devices(context: Any) -> tuple[Any, ...]:
    """The devices that a program is being lowered for, where JAX passes them on."""
    axes = context.module_context.axis_context
    return tuple(getattr(axes, "device_assignment", None) or ())


def is_exporting(context: Any) -> bool:
    return context.module_context.lowering_parameters.for_export


def is_partitioned(context: Any) -> bool:
    """Whether XLA is still to split what is being lowered among several devices."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices > 1


@functools.cache
def has_cudnn() -> bool:
    """Versions 9.10.0 and 9.10.1 count as missing, as cuDNN's own frontend refuses them."""
    from jax._src.cudnn import fused_attention_stablehlo

    try:
        return fused_attention_stablehlo.check_cudnn_version() not in (0, 91000, 91001)
    except (RuntimeError, SystemError):  # The plugin raises the second if the library is missing.
        return False


def skipping_cudnn_checks() -> Any:
    """A context in which JAX traces cuDNN's attention without asking for the library or a card."""
    from unittest import mock

    return mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 91300,
        check_compute_capability=lambda capability: True,
    )


def cudnn_attention() -> tuple[Primitive, Primitive]:
    """The primitives of its two passes."""
    from jax._src.cudnn import fused_attention_stablehlo as fused

    return fused._dot_product_attention_fwd_p_wrapper, fused._dot_product_attention_bwd_p_wrapper


def cudnn_fill(dtype: Any) -> jax.Array:
    """What JAX adds to a masked score. It keeps it this small since cuDNN fails on lower ones."""
    from jax._src.cudnn.fused_attention_stablehlo import get_large_negative_number

    return get_large_negative_number(dtype)


def without_cudnn_bias_gradient(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``, which reads no gradient of a bias. JAX would still have it computed."""

    def without_gradient(equation: Any) -> Any:
        if equation.primitive is not cudnn_attention()[1]:
            return equation
        has_bias, _ = equation.params["variadic_args"]
        params = {**equation.params, "variadic_args": (has_bias, False)}
        return equation.replace(outvars=equation.outvars[:3], params=params)

    program, results = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, constants = opened(without_dead_code(program))
    changed = closed(jaxpr.replace(eqns=[*map(without_gradient, jaxpr.eqns)]), constants)
    flat = _from_jax("jaxpr_as_fun")(changed)(*jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(results), flat)


def lower_with_rules(traced: Any, rules: dict[Primitive, Any]) -> jax.stages.Lowered:
    """Lower a traced program with these rules in place of the primitives' own."""
    pairs: Any = tuple(rules.items())
    parameters = jax.interpreters.mlir.LoweringParameters(pairs)
    return traced.lower(_private_parameters=parameters)


def drop_host_callbacks(lowered: Any) -> None:
    """Keep the calls and forget their Python functions, which only a real device accepts."""
    lowered._lowering.compile_args["host_callbacks"] = []


def trusting_the_lowering_backend() -> Any:
    """A context in which a callback's lowering does not look for the card among JAX's devices."""
    from unittest import mock

    get_backend = jax.interpreters.mlir.ModuleContext.get_backend

    def trusting(context: Any, optional: bool = False) -> Any:
        return context.backend or get_backend(context, optional)

    return mock.patch.object(jax.interpreters.mlir.ModuleContext, "get_backend", trusting)


def compile_time_eval_within(context: Callable[[], Any]) -> Any:
    """A context in which ``jax.ensure_compile_time_eval`` also enters ``context()``."""
    from unittest import mock

    from jax._src import config

    setting = config.eager_constant_folding

    class Setting:
        def __getattr__(self, name: str) -> Any:
            return getattr(setting, name)

        @contextlib.contextmanager
        def __call__(self, is_on: bool) -> Iterator[None]:
            with setting(is_on), context() if is_on else contextlib.nullcontext():
                yield

    return mock.patch.object(config, "eager_constant_folding", Setting())


def without_dead_code(program: Any) -> Any:
    """A closed jaxpr with the same inputs, and only the equations that its results need."""
    live, _ = dce_jaxpr(opened(program)[0], [True] * len(program.out_avals), instantiate=True)
    return closed(live, program.consts)


def register_dce_rule(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """``rule`` takes the used results and the equation. JAX 0.12 passes more between those."""
    dce_rules[primitive] = lambda used_outputs, *rest: rule(used_outputs, rest[-1])


def closed(jaxpr: Any, constants: Any) -> Any:
    """With no constants, each call gives the same object, so that caches keyed by it still hit."""
    if constants:
        return _from_jax("ClosedJaxpr")(jaxpr, constants)
    return _from_jax("close_jaxpr")(jaxpr)


def linearize_for_vjp(
    function: Callable[..., list[Any]], primals: tuple[Any, ...]
) -> tuple[list[Any], list[bool], Any, list[Any]]:
    """What ``jax.vjp`` computes and hides. ``jax.linearize`` would follow other rules.

    That is the outputs, which of them have no tangent, a linear jaxpr from the residuals and the
    tangents to the other outputs' tangents, and the residuals.
    """
    from jax._src.interpreters import ad

    flatten = ad.ft.flatten
    outputs, is_zero, linear, residuals, *structured = ad.linearize(
        function, flatten(primals), is_vjp=True
    )
    linear, later = _from_jax("convert_constvars_jaxpr")(linear), jax.tree.leaves(structured)
    if later:  # From JAX 0.11 some residuals may come after the tangents.
        first, inputs = len(residuals), linear.invars
        inputs = [*inputs[:first], *inputs[-len(later) :], *inputs[first : -len(later)]]
        linear = linear.replace(invars=inputs)
    return outputs.unflatten(), [*is_zero], linear, [*residuals, *later]


def register_as_call(primitive: Primitive) -> None:
    """Tell ``checkify`` and ``sparsify``, which use no trace, that it evaluates its ``jaxpr``."""
    from jax._src import checkify

    checkify.error_checks[primitive] = _checkify_call
    if sparse := sys.modules.get("jax.experimental.sparse.transform"):  # It is slow to import.
        sparse.sparse_rules_bcoo[primitive] = sparse.sparse_rules_bcsr[primitive] = _sparsify_call


def _checkify_call(*args: Any, jaxpr: Any, **_: Any) -> Any:
    from jax._src.checkify import checkify_jaxpr

    start = len(args) - len(jaxpr.in_avals)
    *context, error, enabled = args[:start]  # Only JAX 0.12 has a context.
    return checkify_jaxpr(*context, jaxpr, enabled, error, *args[start:])


def _sparsify_call(environment: Any, *operands: Any, jaxpr: Any, **_: Any) -> Any:
    from jax.experimental.sparse.transform import eval_sparse

    return eval_sparse(*opened(jaxpr), operands, environment)


def itemsize(dtype: Any) -> int:
    """Of any dtype. An extended one, such as Flax's for float8 scales, need not tell its own."""
    if hasattr(dtype, "itemsize"):
        return dtype.itemsize
    stored = dtype._rules.physical_element_aval(dtype)
    return math.prod(stored.shape) * np.dtype(stored.dtype).itemsize


def without_scan3() -> Any:
    """A context for JAX's present ``scan``. Its next has no reverse mode, and no ``vmap``."""
    if not getattr(jax.config, "jax_scan3", False):
        return contextlib.nullcontext()
    from jax._src import config

    return config.scan3(False)


def opened(program: Any) -> tuple[Any, Any]:
    """A jaxpr and its constants. Before JAX 0.11, a closed jaxpr is a type of its own."""
    is_wrapper = JAX_VERSION < (0, 11) and hasattr(program, "jaxpr")
    return program.jaxpr if is_wrapper else program, getattr(program, "consts", ())


def as_closed(body: Any) -> Any:
    """Before JAX 0.11, some primitives hold a closed jaxpr and some an open one."""
    return body if hasattr(body, "consts") else closed(body, ())


def with_constants_as_inputs(program: Any) -> tuple[Any, list[Any]]:
    """A closed jaxpr that takes its constants first, and those constants."""
    jaxpr, constants = opened(program)
    return closed(_from_jax("convert_constvars_jaxpr")(jaxpr), ()), list(constants)


def is_plain_jit(equation: Any) -> bool:
    """Whether an equation is a ``jit`` that asks for no sharding, layout or option."""
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return all(type(sharding).__name__ == "UnspecifiedValue" for sharding in shardings) and not any(
        (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    )


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carried."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carried, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carried)


def source_within(source: Any, caller: Any, keeps_lines: bool) -> Any:
    """Where an equation comes from, once it is inlined into a call that came from ``caller``."""
    if caller is None:
        return source
    scopes = caller.name_stack + source.name_stack
    return (source if keeps_lines else caller).replace(name_stack=scopes)


def no_source() -> Any:
    from jax.extend import source_info_util

    return source_info_util.new_source_info()


def is_staging(trace: Any) -> bool:
    return type(trace).__name__ == "DynamicJaxprTrace"


def is_mapping(trace: Any) -> bool:
    return type(trace).__name__ == "BatchTrace"


def differentiated(trace: Any, operands: Any) -> tuple[int, ...] | None:
    """The positions of the operands that have a tangent, if this is a trace that differentiates."""
    if type(trace).__name__ not in ("JVPTrace", "LinearizeTrace"):
        return None
    tangents = (trace.to_primal_tangent_pair(operand)[1] for operand in operands)
    return tuple(i for i, t in enumerate(tangents) if not isinstance(t, jax.interpreters.ad.Zero))


def primal_of(trace: Any, value: Any) -> Any:
    return trace.to_primal_tangent_pair(value)[0]


def checks_key_reuse() -> bool:
    return jax.config.jax_debug_key_reuse  # type: ignore[attr-defined]


def under_source(source: Any) -> Any:
    """A context in which new equations have these lines, and these scopes too."""
    from jax.extend import source_info_util

    scopes = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scopes)


def bind(equation: Any, source: Any, *operands: Any) -> list[Any]:
    """Run an equation again, under the user's lines and scopes."""
    primitive = equation.primitive
    with under_source(source), equation.ctx.manager:
        out = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return out if primitive.multiple_results else [out]


def mosaic() -> Any:
    """Pallas's Mosaic GPU module, which is slow to import and so is imported on first use."""
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def interpreter() -> Any:
    """Parameters that run a Mosaic GPU kernel on the CPU, with race detection."""
    if hasattr(mosaic(), "InterpretGPUParams"):
        return mosaic().InterpretGPUParams(detect_races=True)
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=True)


def interpreter_found_races() -> bool:
    """Before JAX 0.12 the interpreter prints a race instead of raising."""
    from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races

    return JAX_VERSION < (0, 12) and get_races().races_found


def load(ref: Any, layout: Any) -> jax.Array:
    index = [()] if JAX_VERSION < (0, 11) else []
    return mosaic().load(ref, *index, layout=layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    # From JAX 0.12, plain assignment refuses a store that is not aligned to 32-byte sectors.
    if hasattr(mosaic(), "store"):
        mosaic().store(ref, value, optimized=False)
    else:
        ref[...] = value


def tiled_layout(tiles: tuple[tuple[int, ...], ...]) -> Any:
    """The layout whose three levels of ``tiles`` are spread over warps, lanes and a vector."""
    from jax.experimental.mosaic.gpu import fragmented_array

    layout = fragmented_array.TiledLayout(
        fragmented_array.Tiling(tiles), (-5, -4), (-3, -2), -1, _check_canonical=False
    ).canonicalize()
    return mosaic().Layout.TILED(
        layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim
    )


def traceback(equation: Any) -> Any:
    return equation.source_info.traceback


def frames(equation: Any) -> list[tuple[str, str, int]]:
    """The file, function and line of each call that led to an equation, the innermost first."""
    stack = traceback(equation)
    return [(f.file_name, f.function_name, f.line_num) for f in (stack.frames if stack else ())]


def scopes(equation: Any, source: Any = None) -> list[str]:
    """The named scopes around an equation, the outermost first. An inlined one has a ``source``."""
    return [scope.name for scope in (source or equation.source_info).name_stack.stack]


def origin(traced: Any) -> tuple[str, str]:
    """The name and the file of the function behind a jaxpr, or behind a custom JVP's rule."""
    return traced.debug_info.func_name, traced.debug_info.func_filename or ""


def is_jax_s_own(traced: Any) -> bool:
    return origin(traced)[1].startswith(os.path.dirname(jax.__file__) + os.sep)


def is_checkpoint(equation: Any) -> bool:
    return equation.primitive.name in ("checkpoint", "remat2", "remat3")


def register_gpu_compiler(plugin: str) -> None:
    """Load the CUDA plugin, which JAX gave up on if it started on a machine without a driver."""
    from jax._src import xla_bridge

    jax.devices()
    if "cuda" not in xla_bridge._topology_factories:
        importlib.import_module(f"jax_plugins.xla_{plugin}").initialize()
