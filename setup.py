"""Builds the native loop. Everything else is in pyproject.toml."""

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = "musasim/real/native"


class BuildUnderOneName(build_ext):
    """The loader opens the library by name, to which Python 3.15 would add the platform."""

    def get_ext_filename(self, fullname: str) -> str:
        return f"{fullname.replace('.', '/')}.abi3.so"


setup(
    ext_modules=[
        # A plain C library, loaded through cffi. The simulator needs none, so without a compiler
        # the install goes on.
        Extension(
            "musasim.real.native._loop",
            sources=[f"{NATIVE}/{name}.c" for name in ("loop", "stream", "ping_pong")],
            depends=[f"{NATIVE}/loop.h", f"{NATIVE}/polling.h", "musasim/real/verbs/abi.h"],
            extra_compile_args=["-std=gnu11", "-O2", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildUnderOneName},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
