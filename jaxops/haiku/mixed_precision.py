"""``hk.mixed_precision``, in which one policy covers a layer of ours and its namesake."""

from contextlib import AbstractContextManager
from typing import Any

from haiku import mixed_precision as _stock
from haiku.mixed_precision import current_policy

__all__ = ["clear_policy", "current_policy", "get_policy", "push_policy", "set_policy"]


def _key(cls: Any) -> Any:
    return vars(cls).get("_namesake", cls)


def set_policy(cls: type, policy: Any) -> None:
    """Use ``policy`` for every instance of ``cls``, those that Haiku itself builds too."""
    _stock.set_policy(_key(cls), policy)


def get_policy(cls: type) -> Any:
    """The policy that is set for ``cls``, or None."""
    return _stock.get_policy(cls) or _stock.get_policy(_key(cls))


def clear_policy(cls: type) -> None:
    """Remove any policy of ``cls``."""
    _stock.clear_policy(cls)
    _stock.clear_policy(_key(cls))


def push_policy(cls: type, policy: Any) -> AbstractContextManager[None]:
    """``set_policy`` for the length of a ``with`` block."""
    return _stock.push_policy(_key(cls), policy)
