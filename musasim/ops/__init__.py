"""Operators on GPU tensors, and a runtime for ONNX and .mnn models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from musasim.ops.api import *  # noqa: F403
else:
    # The names load at first use, so that a module of this package can be imported alone.
    import musasim._lazy as _lazy

    def __getattr__(name: str) -> object:
        return _lazy.load(__name__, name)

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
