"""A windowed maximum becomes ``max_pool``, which saves indices in place of its input.

On a CPU, a convolution for which XLA is slow becomes ``conv``, which has faster forms.
"""

from typing import Any

from jaxops._base.windows import window_geometry
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Step
from jaxops._lean.options.patterns import Read, Replacement, is_real
from jaxops.vjp.spatial import conv_cpu
from jaxops.vjp.spatial.conv import conv
from jaxops.vjp.spatial.pool import max_pool

_SETTINGS = ("window_dimensions", "window_strides", "padding", "window_dilation")
_UNPOOLED = (1, 1, (0, 0), 1)


def match_pool(step: Step, target: Target) -> Replacement | None:
    (x,), axes = step.inputs, [*zip(*(step.params[name] for name in _SETTINGS), strict=True)]
    pooled = [axis for axis, settings in enumerate(axes) if settings != _UNPOOLED]
    if not pooled or not is_real(x) or set(step.params["base_dilation"]) != {1}:
        return None
    channels_last = pooled[-1] < len(axes) - 1
    window, strides, padding, dilation = zip(
        *axes[pooled[0] : len(axes) - channels_last], strict=True
    )
    layout = "channels_last" if channels_last else "channels_first"

    def pool(read: Read) -> object:
        return max_pool(read(x), window, strides, padding, dilation=dilation, layout=layout)

    return Replacement(step.outputs[0], pool, [x])


def match_convolution(step: Step, target: Target) -> Replacement | None:
    (x, kernel), params = step.inputs, step.params
    numbers, rank = params["dimension_numbers"], len(x.shape) - 2
    layout = _layouts(rank).get(tuple(numbers))
    is_usual = {*params["lhs_dilation"], params["batch_group_count"]} == {1}
    if not (layout and rank and is_usual and is_real(x)) or target.is_gpu:
        return None
    window = [kernel.shape[axis] for axis in numbers.rhs_spec[2:]]
    strides, padding, dilation = (params[n] for n in ("window_strides", "padding", "rhs_dilation"))
    groups, channels = params["feature_group_count"], x.shape[numbers.lhs_spec[1]]
    geometry = window_geometry(
        "conv", "x", x.shape, window, strides, padding, dilation, layout == "channels_last"
    )
    if not conv_cpu.forms(geometry, groups, channels, kernel.shape[numbers.rhs_spec[0]]):
        return None
    settings = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}

    def convolve(read: Read) -> Any:
        return conv(read(x), read(kernel), layout=layout, **settings)

    return Replacement(step.outputs[0], convolve, [x, kernel])


def _layouts(rank: int) -> dict[Any, str]:
    """By JAX's dimension numbers for the input, the kernel and the output."""
    first, last = tuple(range(rank + 2)), (0, rank + 1, *range(1, rank + 1))
    return {
        (first, first, first): "channels_first",
        (last, (rank + 1, rank, *range(rank)), last): "channels_last",
    }
