"""The native loop against a plain C loop, on a provider that does nothing.

Target: within 1.2 times. The two run in pairs, back to back, and the pair with the median ratio
is shown: a busy neighbour slows both of a pair alike.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from ctypes import c_double, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import stub_verbs

import musasim
from musasim import Lane, Op, PingPongPattern, StreamPattern

TARGET = 1.2
MESSAGES = 200_000
ROUNDS = 101
DEPTH = 128


def compare(folder):
    from musasim.real.verbs.library import ffi

    plain = ctypes.CDLL(stub_verbs.build(folder, "plain_loop.c", "plain.so"))
    plain.plain_stream.argtypes = (c_void_p, c_uint64, c_uint64, c_uint64)
    plain.plain_ping_pong.argtypes = (c_void_p, c_uint64, c_void_p)
    plain.plain_stream.restype = plain.plain_ping_pong.restype = c_double
    stamps = np.ones(MESSAGES, np.uint64)

    with musasim.open() as rank:
        nic = rank.nic("stub0")
        qp, region = nic.queue_pair(nic.completion_queue()), nic.register(rank.alloc_host(4096))
        qp.connect(qp.address)
        lane, handle = Lane(qp, region, region.remote), int(ffi.cast("uintptr_t", qp.handle))

        def stream(signal_every):
            pattern = StreamPattern(
                op=Op.WRITE, size=8, lanes=[lane], iterations=MESSAGES, signal_every=signal_every
            )
            theirs = plain.plain_stream(handle, MESSAGES, DEPTH, signal_every)
            return nic.stream(pattern).send_seconds, theirs

        def ping_pong():
            pattern = PingPongPattern(op=Op.READ, size=8, lane=lane, iterations=MESSAGES)
            theirs = plain.plain_ping_pong(handle, MESSAGES, stamps.ctypes.data)
            return nic.ping_pong(pattern).seconds, theirs

        cases = {
            "stream, 1 in 100 signalled": lambda: stream(100),
            "stream, all signalled": lambda: stream(1),
            "ping-pong of reads": ping_pong,
        }
        print(f"{'ns a message':28}{'ours':>8}{'plain C':>9}{'ratio':>8}")
        ratios = []
        for name, case in cases.items():
            pairs = sorted((case() for _ in range(ROUNDS)), key=lambda pair: pair[0] / pair[1])
            ours, theirs = np.array(pairs[ROUNDS // 2]) / MESSAGES * 1e9
            ratios.append(ours / theirs)
            print(f"{name:28}{ours:8.2f}{theirs:9.2f}{ratios[-1]:8.2f}")
    print(f"target {TARGET}: {'met' if max(ratios) <= TARGET else 'MISSED'}")
    return int(max(ratios) > TARGET)


def main():
    if len(sys.argv) > 1:
        return compare(Path(sys.argv[1]))
    # The loader reads its search path once, so the comparison needs a process of its own.
    with tempfile.TemporaryDirectory() as folder:
        stub_verbs.build(folder)
        environment = {**os.environ, "LD_LIBRARY_PATH": folder, "MUSASIM_SIM": ""}
        return subprocess.run([sys.executable, __file__, folder], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
