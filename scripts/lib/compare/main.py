"""The rounds and the tables of scripts/compare."""
import argparse
import platform
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from contenders import MIB, Contenders
from plot import draw, size_name

PARTS = ["sm", "tcp", "openib", "scale", "sm-plots", "tcp-plots"]
SIZES = [8, 4096, 65536, MIB, 16 * MIB]
UNITS = {"latency": "µs", "bandwidth": "MB/s", "rate": "M/s"}
MPIS = ["Open MPI", "Open MPI on UCX"]

# Group, test, bytes, the peer to beat (None for the best), and the bound on btl / peer.
TARGETS = [
    ("sm, paired", "latency", 8, "raw UCX", 0.9),
    ("sm, paired", "rate", 8, "raw UCX", 2.5),
    *[("sm", "bandwidth", size, None, 1.3) for size in (4096, 65536)],
    *[("sm", "bandwidth", size, None, 1.5) for size in (MIB, 16 * MIB)],
    *[("sm", "latency", size, None, 1) for size in (4096, 65536, MIB)],
    ("tcp", "latency", 8, None, 0.8),
    ("tcp", "rate", 8, None, 10),
    ("tcp", "bandwidth", MIB, None, 1.1),
    ("openib", "latency", 8, "ib_send_lat", 1.15),
    ("openib", "latency", 8, "UCX", 1),
    ("openib", "rate", 8, "ib_send_bw", 5),
    ("openib", "bandwidth", MIB, "ib_write_bw", 0.95),
]


class Figures:
    """Every round's value, by group, test, size and contender."""

    def __init__(self):
        self.values = defaultdict(lambda: defaultdict(list))

    def add(self, group, contender, rows):
        for test, size, value in rows:
            self.values[group, test, size][contender].append(value)

    def medians(self, group, test, size):
        return {name: statistics.median(values) for name, values in self.values.get((group, test, size), {}).items()}

    def ratios(self, group, test, size, ours, theirs):
        """One for each round, so that a slow spell of the machine cancels out."""
        values = self.values[group, test, size]
        return [a / b for a, b in zip(values[ours], values[theirs])]


def figure(value):
    return f"{value:.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")


def table(title, header, rows):
    if rows:
        print(f"\n## {title}\n")
        for row in [header, ["---"] * len(header), *rows]:
            print("| " + " | ".join(row) + " |")


def best(test, medians):
    peers = {name: value for name, value in medians.items() if name != "btl"}
    return (min if test == "latency" else max)(peers, key=peers.get)


def judged(ratios, bound, at_most):
    ratio = statistics.median(ratios)
    met = ratio <= bound if at_most else ratio >= bound
    spread = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return [spread, f"{'≤' if at_most else '≥'} {bound:g}", "met" if met else "**missed**"]


def race(contenders, figures, group, transport, sizes, seconds, touch=False):
    runs = [contenders.btl, contenders.open_mpi, contenders.open_mpi_on_ucx]
    for name, run in zip(["btl", *MPIS], runs):
        figures.add(group, name, run(transport, sizes, seconds, touch))


def one_round(contenders, figures, parts):
    for transport in sorted({"sm", "tcp"}.intersection(parts)):
        sizes = SIZES if transport == "sm" else SIZES[:-1]
        for test in ("latency", "rate"):
            figures.add(transport, "raw UCX", contenders.raw_ucx(transport, test))
        race(contenders, figures, transport, transport, sizes, 0.1)
        race(contenders, figures, f"{transport}, touched", transport, sizes, 0.05, touch=True)
    # These two follow the distance between the cores, which a hypervisor changes within seconds.
    for test, command in [("latency", "pingpong"), ("rate", "stream")] * 3 * ("sm" in parts):
        figures.add("sm, paired", "raw UCX", contenders.raw_ucx("sm", test))
        figures.add("sm, paired", "btl", contenders.btl("sm", [8], 0.1, commands=[command]))
    figures.add("machine", "floor", contenders.floor())
    if "scale" in parts:
        for transport in ("sm", "tcp"):
            group = f"{transport} scale"
            figures.add(group, "63 idle peers", contenders.btl_latency(transport, "--idle-peers", 63))
            figures.add(group, "plain", contenders.btl_latency(transport))
            if transport == "sm":
                figures.add(group, "all transports open", contenders.btl_latency(None))
        for ranks in (2, 8):
            figures.add("stress", ranks, [("rate", 0, contenders.stress_rate(ranks))])


def print_targets(figures):
    rows = []
    for transport, test, size, peer, bound in TARGETS:
        if medians := figures.medians(transport, test, size):
            peer = peer or best(test, medians)
            name = "put" if (transport, test) == ("openib", "bandwidth") else test
            rows.append([transport.split(",")[0], f"{size_name(size)} {name}, {UNITS[test]}", figure(medians["btl"]),
                         f"{figure(medians[peer])} ({peer})",
                         *judged(figures.ratios(transport, test, size, "btl", peer), bound, test == "latency")])
    table("Against the peers", ["Transport", "Test", "btl", "Peer", "Ratio (range)", "Target", ""], rows)


def print_scale(contenders, figures):
    rows = []
    for transport in ("sm", "tcp", "openib"):
        group = f"{transport} scale", "latency", 8
        medians = figures.medians(*group)
        for name in sorted(medians.keys() - {"plain"}):
            rows.append([transport, f"8 B latency with {name}, against plain",
                         f"{figure(medians[name])} / {figure(medians['plain'])} µs",
                         *judged(figures.ratios(*group, name, "plain"), 1.2, True)])
    rates = figures.medians("stress", "rate", 0)
    rows.append(["sm", "`stress` on 2 cores, 8 ranks against 2", f"{figure(rates[8])} / {figure(rates[2])} M/s",
                 *judged(figures.ratios("stress", "rate", 0, 8, 2), 0.25, False)])
    limits = [("sm", "shared memory mapped per rank, 64 ranks all-to-all", contenders.shared_memory(64), 16, "MiB")]
    loads = [(transport, contenders.idle_load(transport)) for transport in ("sm", "tcp")]
    loads += [("openib", load) for load in figures.medians("openib scale", "load", 0).values()]
    limits += [(transport, "a node idle in `wait`", load, 1, "% of a core") for transport, load in loads]
    for transport, test, value, limit, unit in limits:
        rows.append([transport, test, f"{value:.2f} {unit}", "", f"≤ {limit}", "met" if value <= limit else "**missed**"])
    table("At scale and at rest", ["Transport", "Test", "btl", "Ratio (range)", "Target", ""], rows)


def print_all(figures):
    for suffix, title in (("", "All figures"), (", touched", "With every cache line written and read")):
        rows = []
        for transport in ("sm", "tcp"):
            for test, sizes in (("latency", SIZES), ("rate", SIZES[:1]), ("bandwidth", SIZES[1:])):
                for size in sizes:
                    if medians := figures.medians(transport + suffix, test, size):
                        ratios = figures.ratios(transport + suffix, test, size, "btl", best(test, medians))
                        rows.append([transport, f"{size_name(size)} {test}, {UNITS[test]}",
                                     *(figure(medians[name]) for name in ["btl", *MPIS]),
                                     f"{statistics.median(ratios):.2f}"])
        table(title, ["Transport", "Test", "btl", *MPIS, "btl / best peer"], rows)
    floors = [(test, size) for group, test, size in figures.values if group == "machine"]
    table("The machine", ["Bare C, two pinned processes", "Median"],
          [[f"{test}, {size_name(size)}", f"{figure(figures.medians('machine', test, size)['floor'])} {UNITS[test.split()[-1]]}"]
           for test, size in floors])


def sweep(contenders, rounds, transport, folder):
    figures, sizes = Figures(), [1 << bits for bits in range(25)]
    folder.mkdir(parents=True, exist_ok=True)
    for _ in range(rounds):
        race(contenders, figures, transport, transport, sizes, 0.015)
    for test in ("latency", "bandwidth"):
        series = {name: [(size, figures.medians(transport, test, size)[name]) for size in sizes]
                  for name in ["btl", *MPIS]}
        direction = "lower" if test == "latency" else "higher"
        draw(folder / f"{transport}-{test}.svg", f"{transport}: {test} ({direction} is better)", UNITS[test], series)
    print(f"compare: the plots are in {folder}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(prog="scripts/compare")
    for path in ("root", "harness", "mpirun", "ucx", "programs", "plots"):
        parser.add_argument(f"--{path}", type=Path)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="1..99")
    parser.add_argument("parts", nargs="*", metavar="PART")
    arguments = parser.parse_args()
    parts = arguments.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}; there are: {' '.join(PARTS)}")

    contenders, figures = Contenders(arguments), Figures()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version}" for name, version in contenders.versions().items())
    print(f"{versions}; {processor.group(1) if processor else platform.machine()}. Medians of {arguments.rounds} rounds.")
    for number in range(arguments.rounds if {"sm", "tcp", "scale"}.intersection(parts) else 0):
        print(f"compare: round {number + 1} of {arguments.rounds}", file=sys.stderr)
        one_round(contenders, figures, parts)
    if "openib" in parts:
        print("compare: all rounds on soft-RoCE, which is emulated", file=sys.stderr)
        for name, rows in contenders.soft_roce(arguments.rounds):
            at_scale = name in ("plain", "63 idle peers", "at rest")
            figures.add("openib scale" if at_scale else "openib", name, rows)
    sys.stdout.reconfigure(line_buffering=True)
    print_targets(figures)
    if "scale" in parts:
        print_scale(contenders, figures)
    print_all(figures)
    for transport in ("sm", "tcp"):
        if f"{transport}-plots" in parts:
            sweep(contenders, min(arguments.rounds, 3), transport, arguments.plots or arguments.root / "docs/plots")


main()
