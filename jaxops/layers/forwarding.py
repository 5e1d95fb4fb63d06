"""Makes one of our packages give every name and submodule of the framework that it stands for."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def stand_in_for(stock: ModuleType, name: str, own: Sequence[str]) -> None:
    """Let the package ``name`` give its ``own`` names, and all other public ones of ``stock``."""
    package = sys.modules[name]
    for named in (getattr(package, attribute) for attribute in own):
        if getattr(named, "__module__", "").startswith(f"{name}._"):
            named.__module__ = name  # Pickles then name no private file.

    def __getattr__(attribute: str) -> Any:
        is_public = attribute == "__version__" or not attribute.startswith("_")
        if is_public and hasattr(stock, attribute):
            return getattr(stock, attribute)
        raise AttributeError(f"neither {name} nor {stock.__name__} has {attribute!r}")

    def __dir__() -> list[str]:
        return sorted({*own, *_public_names(stock)})

    exported = sorted({*own, *getattr(stock, "__all__", _public_names(stock))})
    vars(package).update(__getattr__=__getattr__, __dir__=__dir__, __all__=exported)
    # It goes first, or Python would load a second copy of a subpackage's modules.
    sys.meta_path.insert(0, _Submodules(package, stock))


def _public_names(module: ModuleType) -> list[str]:
    return [name for name in dir(module) if not name.startswith("_")]


class _Submodules(MetaPathFinder, Loader):
    """Imports ``package.x`` as the very module ``stock.x``, unless the package has its own."""

    def __init__(self, package: ModuleType, stock: ModuleType) -> None:
        self.prefix, self.stock_prefix = f"{package.__name__}.", f"{stock.__name__}."
        self.own = {module.name for module in pkgutil.iter_modules(package.__path__)}

    def _stock_name(self, name: str) -> str:
        return self.stock_prefix + name.removeprefix(self.prefix)

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(self.prefix) or fullname.removeprefix(self.prefix) in self.own:
            return None
        exists = importlib.util.find_spec(self._stock_name(fullname)) is not None
        return ModuleSpec(fullname, self) if exists else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._stock_name(module.__name__))
