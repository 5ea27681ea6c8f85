"""Operators on GPU tensors, and a runtime for ONNX and .mnn models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from musasim.ops.api import *  # noqa: F403
else:
    # The names load at first use, so that a module of this package can be imported alone.

    def __getattr__(name: str) -> object:
        from importlib import import_module
        from importlib.util import find_spec

        if name.isidentifier() and find_spec(f"musasim.ops.{name}"):
            return import_module(f"musasim.ops.{name}")
        api = import_module("musasim.ops.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'musasim.ops' has no attribute {name!r}")
        globals()[name] = getattr(api, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
