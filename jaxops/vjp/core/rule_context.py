"""The JAX configuration under which an op's rules run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxops._base import compat
from jaxops._base.dtypes import standard_promotion
from jaxops.vjp.core.record import OPS, Op


class RuleContext(NamedTuple):
    """A rule may be traced after the scopes around its op have closed, so it enters them again."""

    matmul_precision: str | None
    jit_is_disabled: bool
    is_builtin: bool

    @classmethod
    def present(cls, op: Op) -> "RuleContext":
        config: Any = jax.config
        is_builtin = OPS.get(op.name) is op
        return cls(config.jax_default_matmul_precision, config.jax_disable_jit, is_builtin)

    def run(self, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(rule, *args, **kwargs)
        # Like a primitive, a built-in rule is compiled even under disable_jit. The debugging modes
        # then check its results, and not the infinities that it uses on the way.
        as_one_step = self.jit_is_disabled and self.is_builtin
        with (
            jax.default_matmul_precision(self.matmul_precision),
            jax.disable_jit(self.jit_is_disabled and not as_one_step),
            standard_promotion(),
            compat.without_scan3(),
        ):
            return jax.jit(bound)() if as_one_step else bound()
