"""Builds the native loop. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        # A plain C library, loaded through cffi. The simulator needs none, so without a compiler
        # the install goes on.
        Extension(
            "musasim.real.native._loop",
            sources=["musasim/real/native/loop.c"],
            depends=["musasim/real/native/loop.h", "musasim/real/verbs/abi.h"],
            extra_compile_args=["-std=gnu11", "-O2", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
