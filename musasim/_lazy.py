"""A package's public names, loaded from its `api` module at first use."""

import sys
from importlib import import_module
from importlib.util import find_spec


def load(package: str, name: str) -> object:
    """The body of a package's `__getattr__`: a submodule, or a name in `api.__all__`."""
    if name.isidentifier() and find_spec(f"{package}.{name}"):
        return import_module(f"{package}.{name}")
    api = import_module(f"{package}.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    value = getattr(api, name)
    setattr(sys.modules[package], name, value)
    return value
