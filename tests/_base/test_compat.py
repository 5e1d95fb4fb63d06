"""A name that JAX moves or deletes breaks no more than it must."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Jaxpr

import jaxops
from jaxops._base import compat

WITHOUT_PRIVATE_NAMES = """
import builtins, importlib, sys
import jax

def refusing(load):
    def checked(name, *args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        if name.startswith("jax._src") and caller.startswith("jaxops"):
            raise ImportError(name)
        return load(name, *args, **kwargs)
    return checked

builtins.__import__ = refusing(builtins.__import__)
importlib.import_module = refusing(importlib.import_module)
import jaxops
print(jax.grad(jaxops.relu)(2.0))
"""


def test_the_import_and_an_op_need_no_private_name():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_PRIVATE_NAMES]).strip() == b"1.0"


@pytest.mark.skipif(compat.JAX_VERSION < (0, 11), reason="a closed jaxpr still wraps a jaxpr")
def test_nothing_reads_the_attribute_that_jax_will_delete(monkeypatch):
    readers = set()

    def noted(jaxpr):
        readers.add(sys._getframe(1).f_globals["__name__"].partition(".")[0])
        return jaxpr

    def loss(x):
        return jax.lax.scan(lambda x, _: (jaxops.gelu(x @ x), None), x, length=2)[0].sum()

    monkeypatch.setattr(Jaxpr, "jaxpr", property(noted), raising=False)
    assert jaxops.report(jaxops.lean(loss), jnp.ones((8, 8))).arrays
    assert "jaxops" not in readers
