"""What Haiku's layers have in common."""

import functools
import math
from typing import TYPE_CHECKING, Any

import haiku as hk
from jax import Array

from jaxops.layers.shell import Layer, MatchesNamesake, choose, namesake, spelled_out

if TYPE_CHECKING:
    from haiku._src.module import ModuleMetaclass
else:
    ModuleMetaclass = type(hk.Module)


class _Meta(MatchesNamesake, ModuleMetaclass):
    pass


class Chooses(hk.Module, metaclass=_Meta):
    """Adds ``residual`` and ``implementation`` to the constructor of the next base class."""

    residual = implementation = None

    def __init__(
        self,
        *args: Any,
        residual: str | None = None,
        implementation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        choose(self, residual, implementation)


def drop_in(cls: Layer) -> Layer:
    """Mark a class as its last base's namesake, which follows that one's precision policy.

    Haiku finds a policy by a layer's exact class, so ours borrows it for the length of a call.
    """
    ours: Any = namesake(spelled_out(cls))
    call, policies = ours.__call__, hk.mixed_precision

    @functools.wraps(call)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        policy = policies.get_policy(ours._namesake)
        if policy is None or type(self) is not ours or policies.get_policy(ours) is not None:
            return call(self, *args, **kwargs)
        with policies.push_policy(ours, policy):
            return call(self, *args, **kwargs)

    ours.__call__ = __call__
    return cls


def weights_and_bias(
    layer: Any, shape: tuple[int, ...], bias_shape: tuple[int, ...], dtype: Any
) -> tuple[Array, Array | None]:
    """The parameters of a ``Linear`` or a convolution, made as Haiku makes them."""
    default = hk.initializers.TruncatedNormal(1 / math.sqrt(math.prod(shape[:-1])))
    w = hk.get_parameter("w", shape, dtype, layer.w_init or default)
    return w, hk.get_parameter("b", bias_shape, dtype, layer.b_init) if layer.with_bias else None


def linear_parameters(layer: Any, x: Array) -> tuple[Array, Array | None]:
    layer.input_size = x.shape[-1]
    return weights_and_bias(layer, (x.shape[-1], layer.output_size), (layer.output_size,), x.dtype)
