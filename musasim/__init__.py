"""One Python interface to GPUs and RDMA NICs, on hardware or on a model of the S5000."""

from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from musasim.api import *  # noqa: F403
else:
    # The names load at first use, so that a command's --help need not wait for NumPy.

    def __getattr__(name: str) -> object:
        from importlib import import_module
        from importlib.util import find_spec

        if name.isidentifier() and find_spec(f"musasim.{name}"):
            return import_module(f"musasim.{name}")
        api = import_module("musasim.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'musasim' has no attribute {name!r}")
        globals()[name] = getattr(api, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
