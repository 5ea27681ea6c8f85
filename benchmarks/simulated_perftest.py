"""What long simulated tests cost, as whole processes, against one default run of the same tool.

Targets: `-a` at most 4 times, 10^8 iterations at most 1.5 times, and `--help` within 0.3 s.
Each figure is the least CPU time of interleaved runs.
"""

import argparse
import resource
import subprocess
import sys

TOOLS = [f"ib_{verb}_{test}" for verb in ("send", "write", "read") for test in ("bw", "lat")]
TOOLS += ["ib_atomic_bw", "ib_atomic_lat", "ib_write_bw -q 16 --use_musa=0 --use_musa_dmabuf"]
LIMITS = {"-a": 4.0, "-n 100000000": 1.5}
HELP_SECONDS = 0.3


def cpu_seconds(line):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run(
        [sys.executable, "-m", "musasim", *line.split()], capture_output=True, check=True
    )
    return used() - before


def best(lines, rounds):
    times = [[cpu_seconds(line) for line in lines] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    (seconds,) = best(["ib_write_bw --help"], rounds)
    print(f"--help: {seconds:.2f} s")
    met = seconds <= HELP_SECONDS
    for tool in TOOLS:
        # Atomics have one size.
        variants = [options for options in LIMITS if options != "-a" or "atomic" not in tool]
        default, *others = best([f"{tool} --sim s5000 {more}" for more in ["", *variants]], rounds)
        ratios = {options: other / default for options, other in zip(variants, others, strict=True)}
        met &= all(ratio <= LIMITS[options] for options, ratio in ratios.items())
        shown = ", ".join(f"{options}: {ratio:.2f}x" for options, ratio in ratios.items())
        print(f"{tool}: {default:.2f} s; {shown}")
    print("All targets met." if met else "A target was missed.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
