"""One Python interface to GPUs and RDMA NICs, on hardware or on a model of the S5000."""

from typing import TYPE_CHECKING

__version__ = "0.2.1"

if TYPE_CHECKING:
    from musasim.api import *  # noqa: F403
else:
    # The names load at first use, so that a command's --help need not wait for NumPy.
    import musasim._lazy as _lazy

    def __getattr__(name: str) -> object:
        return _lazy.load(__name__, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
