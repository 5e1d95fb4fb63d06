"""How a head's work is divided among devices and into chunks. It follows from the types alone."""

import math
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._base.sharding import Spec, axis_names, explicit_spec, free_entry, mesh_of

_FEWEST_LOGITS = 2**20  # In a smaller chunk, the loop's overhead shows.
_TOKENS_PER_READ = 256  # A product over fewer tokens spends its time reading the kernel.
# On a GPU, adding to the kernel's gradient would take a quarter of a chunk's time below this many
# tokens. For a head with fewer logits than the second number, that is not worth any memory.
_TOKENS_PER_SUM, _LARGE_HEAD = 2048, 2**28


class Plan(NamedTuple):
    """Where ``tokens`` and ``classes`` name mesh axes, each device loops over its own share.

    Where that is unknown, each token axis is cut into so many ``groups``, and XLA shards those.
    """

    tokens: Spec
    classes: tuple[str, ...]
    explicit_axes: tuple[str, ...]
    chunk_size: int
    defers_kernel_gradient: bool  # Its two factors are returned, since they are smaller.
    groups: tuple[int, ...] = ()

    def spec(self, per_class: bool = False) -> jax.P:
        """Of an array that has the token axes, and then one of features or of classes."""
        return jax.P(*self.tokens, (self.classes or None) if per_class else None)

    def explicit_spec(self, per_class: bool = False) -> jax.P:
        names = (axis_names([entry]) for entry in self.spec(per_class))
        return jax.P(*(tuple(n for n in each if n in self.explicit_axes) or None for each in names))


def make_plan(
    hidden: Array,
    kernel: Array,
    labels: Array,
    chunk_size: int | None,
    trains_kernel: bool,
    on_gpu: bool,
) -> Plan:
    mesh, tokens = mesh_of([hidden, kernel, labels]), explicit_spec(hidden)[:-1]
    class_axes = axis_names([free_entry(explicit_spec(kernel)[1], tokens)])
    is_unknown = _devices(mesh, mesh.auto_axes) > 1
    width, classes = kernel.shape[0], kernel.shape[1] // _devices(mesh, class_axes)
    plan = Plan(tokens, class_axes, mesh.explicit_axes, _TOKENS_PER_READ, False)
    if any(map(jax.export.is_symbolic_dim, hidden.shape + kernel.shape)):
        return plan._replace(chunk_size=chunk_size or _TOKENS_PER_READ)

    spread = _over_auto_axes(mesh, tokens, hidden.shape) if is_unknown else tokens
    everything = math.prod(hidden.shape[:-1])
    count = everything // _devices(mesh, axis_names(spread))
    has_few_tokens = count * (width + classes) < 2 * width * classes
    plan = plan._replace(defers_kernel_gradient=trains_kernel and has_few_tokens)
    loop_pays = not has_few_tokens if trains_kernel else 2 * count > width
    if is_unknown and not loop_pays and chunk_size is None:
        # XLA may leave the kernel where it is, unless one axis splits both it and the tokens.
        is_gathered = not set(axis_names(explicit_spec(kernel))).isdisjoint(axis_names(tokens))
        groups = () if is_gathered else (1,) * len(tokens)
        return plan._replace(chunk_size=max(everything, 1), groups=groups)
    if is_unknown:
        plan = plan._replace(groups=tuple(_devices(mesh, axis_names([each])) for each in spread))
    if chunk_size is None:
        adds = trains_kernel and not has_few_tokens
        size = _chunk(count, width, classes, adds, on_gpu)
        return plan._replace(chunk_size=size)
    share = chunk_size // _devices(mesh, axis_names(spread))
    return plan._replace(chunk_size=max(share, 1))


def _chunk(tokens: int, width: int, classes: int, adds_to_kernel: bool, on_gpu: bool) -> int:
    """The tokens in one device's chunk."""
    if not adds_to_kernel:
        return max(min(width // 2, _TOKENS_PER_READ), _FEWEST_LOGITS // classes, 1)
    # Logits of half the kernel's size need about as much memory as its gradient does anyway.
    size = max(width // 2, _FEWEST_LOGITS // classes, 1)
    if on_gpu and tokens * classes >= _LARGE_HEAD:
        size = max(size, min(_TOKENS_PER_SUM, tokens // 4))
    return max(min(size, -(-tokens // 2)), 1)


def _over_auto_axes(mesh: Any, tokens: Spec, shape: tuple[int, ...]) -> Spec:
    """Gives each Auto axis to the first token axis that it divides, as data parallelism does."""
    entries = [axis_names([entry]) for entry in tokens]
    for name in (name for name in mesh.auto_axes if mesh.shape[name] > 1):
        for axis, names in enumerate(entries):
            if shape[axis] % _devices(mesh, (*names, name)) == 0:
                entries[axis] = (*names, name)
                break
    return tuple(names or None for names in entries)


def _devices(mesh: Any, axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[name] for name in axes)
