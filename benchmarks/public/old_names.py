"""Puts back the names that JAX has removed, and that T5 and AlphaFold still use."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp


def _clip(x: Any, *bounds: Any, **named: Any) -> Any:
    bounds_by_name = {name.removeprefix("a_"): bound for name, bound in named.items()}
    return jnp.asarray(x).clip(*bounds, **bounds_by_name)


def restore() -> None:
    util = SimpleNamespace(wraps=lambda function, docstr: functools.wraps(function))
    vars(jax).update(tree_map=jax.tree.map, util=util)
    vars(jnp).update(clip=_clip)
