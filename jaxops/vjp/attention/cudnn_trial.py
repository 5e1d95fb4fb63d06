"""The small attention on which cuDNN is proved: the same kind of call, with short sequences."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.dtypes import is_float, widen
from jaxops._dispatch import proof
from jaxops._dispatch.backends import Choice
from jaxops._dispatch.choice import Request
from jaxops.vjp.attention import blockwise, cudnn
from jaxops.vjp.attention.operands import Operands, Settings, Window

_BATCH, _KEY_HEADS, _LENGTH = 2, 2, 256
_LEFT = 100  # A window this wide hides some keys of such a sequence.


def is_proved(request: Request, operands: Operands, settings: Settings) -> bool:
    """Whether cuDNN may take this call; see ``proof.passes``."""
    query, key, *_ = operands
    dtype, group, features = query.dtype, query.shape[2] // key.shape[2], query.shape[3]
    given = tuple(name for name, array in operands._asdict().items() if array is not None)
    window = Window(None if settings.window.left is None else _LEFT, settings.window.right)
    small = Settings(features**-0.5, window, _LENGTH, uses_cudnn=True, cudnn_is_named=True)

    def reference(arrays: Any) -> Any:
        wide = jax.tree.map(lambda array: widen(array) if is_float(array) else array, arrays)
        return _both_passes(blockwise, small, wide)

    def trial() -> proof.Trial:
        arrays = _draw(dtype, group, features, given)
        noise = 4 * float(jnp.finfo(dtype).eps)  # cuDNN rounds the weights and their gradients.
        return proof.Trial(functools.partial(_both_passes, cudnn, small), reference, arrays, noise)

    return proof.passes(request, Choice("cudnn"), dtype, (group, features, given, window), trial)


def _both_passes(backend: Any, settings: Settings, arrays: Any) -> Any:
    operands, g = arrays
    wanted = [name for name in cudnn.DIFFERENTIATED if getattr(operands, name) is not None]
    attended = backend.forward(operands, settings)
    return attended.out, backend.backward(operands, settings, wanted, attended, g)


def _draw(dtype: Any, group: int, features: int, given: tuple[str, ...]) -> tuple[Operands, Any]:
    """The ``given`` operands, and a cotangent."""
    random, heads = np.random.default_rng(0), _KEY_HEADS * group

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape).astype(dtype)

    arrays: dict[str, Any] = {
        "query": normal(_BATCH, _LENGTH, heads, features),
        "key": normal(_BATCH, _LENGTH, _KEY_HEADS, features),
        "value": normal(_BATCH, _LENGTH, _KEY_HEADS, features),
        "bias": normal(1, heads, _LENGTH, _LENGTH),
        "mask": random.random((_BATCH, 1, _LENGTH, _LENGTH)) < 0.75,
        "query_seq_lengths": np.array([_LENGTH, 150], np.int32),
        "key_value_seq_lengths": np.array([170, _LENGTH], np.int32),
    }
    return Operands(**{name: arrays[name] for name in given}), normal(*arrays["query"].shape)
