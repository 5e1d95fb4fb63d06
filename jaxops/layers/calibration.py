"""Initial quantiser parameters from several batches."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxops._base.checks import reject

Path = tuple[Any, ...]


def averaged(
    owner: str, initialize: Callable[..., Mapping[Path, Array]], batches: Iterable[Any]
) -> dict[Path, Array]:
    """The mean of ``initialize(*batch)``, each batch counting by its number of examples.

    A batch that is not a tuple is the only argument. A step is linear in ``mean|x|``, so the mean
    of the steps is the step of all the batches.
    """
    if hasattr(batches, "shape"):
        got = f"one array of shape {batches.shape}"
        reject(owner, "batches", "an iterable of batches, such as [x]", got, TypeError)
    means: dict[Path, Array] = {}
    seen: dict[Path, int] = {}
    empty = True
    for batch in batches:
        empty = False
        size = next((len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)), 1)
        for path, value in initialize(*(batch if isinstance(batch, tuple) else [batch])).items():
            seen[path], mean = seen.get(path, 0) + size, means.get(path, value)
            means[path] = mean + (value - mean) * (size / max(seen[path], 1))
    if empty:
        reject(owner, "batches", "at least one batch", "none")
    return means


def only_new(owner: str, made: Mapping[Path, Any], given: Mapping[Path, Any]) -> dict[Path, Any]:
    """The parameters that a calibration run added. Any but a quantiser's would be random."""
    new = {path: value for path, value in made.items() if path not in given}
    for path in new:
        if path[-1] not in ("step", "zero_point"):
            accepted = "complete but for the quantisers (name each layer as in the float model)"
            reject(owner, "the parameters", accepted, f"none at {'/'.join(path)}")
    return new
