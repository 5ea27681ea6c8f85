"""Compiled kernels, kept on disk. A cache that is damaged or cannot be written only costs time."""

from __future__ import annotations

import json
from contextlib import suppress
from hashlib import sha256

from musasim import files
from musasim.interface.errors import UsageError
from musasim.real.gpu.compilers import Compiler

_FORMAT = 1
_DIGEST_BYTES = sha256().digest_size


def compiled_image(compiler: Compiler, source: str, arch: str, name: str) -> bytes:
    key = json.dumps([_FORMAT, compiler.identity, arch, compiler.flags(arch), source])
    path = files.cache_folder("kernels") / sha256(key.encode()).hexdigest()
    with suppress(OSError):
        # Drivers take an image without its length, so a short one must never reach them.
        entry = path.read_bytes()
        digest, image = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if sha256(image).digest() == digest:
            return image
    image = compiler.compile(source, arch, name)
    with suppress(OSError, UsageError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(sha256(image).digest() + image)
    return image
