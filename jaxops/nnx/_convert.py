"""From a float model to a quantised one, and on to integers."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._base.checks import reject
from jaxops.layers.calibration import averaged
from jaxops.layers.lsq import INPUTS, LSQ, WEIGHTS, Integers
from jaxops.nnx._layers import Conv, value_of
from jaxops.nnx._quantized import Quantized, QuantizedConv, QuantizedLinear, Quantizer

Model = TypeVar("Model", bound=nnx.Module)
PerLayer = LSQ | Callable[[str], LSQ | None] | None
Forward = Callable[..., Any]

_QUANTIZED: dict[type, type] = {
    nnx.Linear: QuantizedLinear,
    nnx.Conv: QuantizedConv,
    Conv: QuantizedConv,
}


def _named(model: nnx.Module, kinds: Any) -> Iterator[tuple[str, Any]]:
    for path, module in nnx.iter_modules(model):
        if isinstance(module, kinds):
            yield ".".join(map(str, path)), module


def quantize(
    model: Model,
    batches: Iterable[Any] = (),
    *,
    weights: PerLayer = WEIGHTS,
    inputs: PerLayer = INPUTS,
    skip: Collection[str] = (),
    forward: Forward | None = None,
) -> Model:
    """A copy of ``model`` whose ``Linear`` and ``Conv`` layers are quantised and calibrated.

    Args:
        batches, forward: as for ``calibrate``. Needed unless only weights are quantised.
        weights, inputs: an ``LSQ``, None for floating point, or a function that returns either
            from a layer's path, such as ``"blocks.0.up"``.
        skip: the paths of layers, or of modules around them, to leave as they are.
    """
    if not isinstance(model, nnx.Module):
        reject("nnx.quantize", "model", "an nnx.Module", type(model).__name__, TypeError)
    copy = nnx.clone(model)
    skipped: set[int] = set()
    for path in [skip] if isinstance(skip, str) else skip:
        skipped |= {id(module) for _, module in nnx.iter_modules(_module_at(copy, path))}
    converted = []
    for path, layer in list(_named(copy, (nnx.Linear, nnx.Conv))):
        if id(layer) in skipped or isinstance(layer, Quantized):
            continue
        grids = [grid(path) if callable(grid) else grid for grid in (weights, inputs)]
        if grids != [None, None]:
            converted.append(_convert(path, layer, *grids))
    if not converted:
        reject("nnx.quantize", "model", "one with a float Linear or Conv left to quantise", "none")
    if any(layer.input_quantizer is not None for layer in converted):
        sides = ((layer.input_quantizer, layer.weight_quantizer) for layer in converted)
        _calibrate("nnx.quantize", copy, {id(q) for pair in sides for q in pair}, batches, forward)
    return copy


def _module_at(model: nnx.Module, path: str) -> nnx.Module:
    """Follows attributes, as a shared module is listed under only one of its paths."""
    node: Any = model
    try:
        for key in path.split("."):
            node = node[int(key)] if key.isdigit() else getattr(node, key, None) or node[key]
    except (LookupError, TypeError, AttributeError):
        node = None
    if not isinstance(node, nnx.Module):
        example = next((name for name, _ in _named(model, (nnx.Linear, nnx.Conv))), "head")
        reject("nnx.quantize", "skip", f"paths of modules, such as {example!r}", repr(path))
    return node


def _convert(path: str, layer: Any, weights: LSQ | None, inputs: LSQ | None) -> Any:
    if type(layer) not in _QUANTIZED:
        got = f"the subclass {type(layer).__name__}, whose own code would be lost"
        reject("nnx.quantize", f"layer {path!r}", "a plain layer, or in skip", got, TypeError)
    # Changed in place, so that whatever else in the copy refers to the layer still does.
    object.__setattr__(layer, "__class__", _QUANTIZED[type(layer)])
    layer._add_quantizers(weights, inputs)
    return layer


def calibrate(model: nnx.Module, batches: Iterable[Any], *, forward: Forward | None = None) -> None:
    """Set every quantiser's step, in place, from what it receives on ``batches``.

    A quantiser that is called several times gets the largest of the steps that its calls ask for.
    Nothing else in the model changes, running statistics and random streams included.

    Args:
        batches: each is the model's argument, or a tuple of its arguments.
        forward: ``forward(model, *arguments)``, where calling the model does not serve.
    """
    everything = {id(quantizer) for _, quantizer in _named(model, Quantizer)}
    _calibrate("nnx.calibrate", model, everything, batches, forward)


def _calibrate(
    owner: str, model: nnx.Module, ids: set[int], batches: Iterable[Any], forward: Forward | None
) -> None:
    chosen = {
        path: quantizer for path, quantizer in _named(model, Quantizer) if id(quantizer) in ids
    }

    def initialize(*arguments: Any) -> dict[tuple[str, ...], Any]:
        trial = nnx.clone(model)
        watched = {path: q for path, q in _named(trial, Quantizer) if path in chosen}
        for quantizer in watched.values():
            quantizer._calibrating = True
            quantizer.step[...] = jnp.zeros_like(quantizer.step[...])  # Any call raises it.
        (forward or type(trial).__call__)(trial, *arguments)
        return {
            (path, name): value
            for path, quantizer in watched.items()
            if quantizer.step[...].all()
            for name, value in quantizer._parameters().items()
        }

    values = averaged(owner, initialize, batches)
    for path in (path for path in chosen if (path, "step") not in values):
        accepted = "ones that reach every quantiser (skip a layer that is never called)"
        reject(owner, "batches", accepted, f"none that reaches {path!r}")
    for (path, name), value in values.items():
        getattr(chosen[path], name)[...] = value


class ExportedLayer(NamedTuple):
    """NumPy arrays. ``weights`` is None for a float kernel, and so on."""

    weights: Integers | None
    bias: np.ndarray | None
    input_scale: np.ndarray | None
    input_zero_point: np.ndarray | None


def export(model: nnx.Module) -> dict[str, ExportedLayer]:
    """Each quantised layer's integer weights, scales and zero points, by path.

    ``weights.dequantize()`` is exactly the float32 kernel that the layer computes with.
    """
    return {path: _export(layer) for path, layer in _named(model, Quantized)}


def _export(layer: Any) -> ExportedLayer:
    weights, of_input = None, (None, None)
    if (quantizer := layer.weight_quantizer) is not None:
        kernel, parameters = layer._masked_kernel(), quantizer._parameters()
        if stacked := len(layer._stack):
            between = tuple(range(stacked, stacked + kernel.ndim - parameters["step"].ndim))
            parameters = {name: jnp.expand_dims(p, between) for name, p in parameters.items()}
        weights = quantizer.lsq.export(kernel, **parameters)
    if (quantizer := layer.input_quantizer) is not None:
        of_input = quantizer.lsq.export(0.0, **quantizer._parameters())[1:]
    bias = value_of(layer.bias)
    return ExportedLayer(weights, None if bias is None else np.array(bias), *of_input)
