"""What is measured: the rows of each part, who runs in them, and btl's targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

KIB, MIB = 1 << 10, 1 << 20
SIZES = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB]
SM_SIZES = sorted([*SIZES, KIB, 256 * KIB])
# Four steps to each power of two. The peers run only at the powers themselves.
PLOT_SIZES = [1, 2, *(quarters << bits for bits in range(22) for quarters in range(4, 8)), 16 * MIB]
# Many ranks send at once: two of them to each other, all to all, or all to one.
PATTERNS = ["both", "all-to-all", "gather"]
MANY_RANKS = 4
UNITS = {"latency": "µs", "bandwidth": "MB/s", "rate": "M/s", **dict.fromkeys(PATTERNS, "MB/s")}
PARTS = ["sm", "tcp", "openib", "mpi", "scale", "machine", "sm-plots", "tcp-plots"]

BTL, BASELINE, BARE_C = "btl", "baseline", "bare C"
OPEN_MPI, OPEN_MPI_ON_UCX, RAW_UCX = "Open MPI", "Open MPI on UCX", "raw UCX"
UCX, PERFTEST = "UCX", "perftest"
MPIS = (OPEN_MPI, OPEN_MPI_ON_UCX)
OPEN_MPI_ON_BTL = "Open MPI on btl"
MPI_JOBS = (*MPIS, OPEN_MPI_ON_BTL)
PEERS = (*MPIS, RAW_UCX, UCX, PERFTEST)
# By their names on the command line.
CONTENDERS = {
    "btl": (BTL, OPEN_MPI_ON_BTL),
    "baseline": (BASELINE,),
    "ompi": (OPEN_MPI,),
    "ompi-ucx": (OPEN_MPI_ON_UCX,),
    "ucx": (RAW_UCX, UCX),
    "perftest": (PERFTEST,),
}
# In the part `scale`, btl runs against itself.
PLAIN, IDLE_PEERS, ALL_OPEN = "plain", "63 idle peers", "all transports open"
TWO_RANKS, EIGHT_RANKS = "2 ranks", "8 ranks"


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


@dataclass(frozen=True)
class Row:
    part: str
    transport: str
    test: str
    size: int
    variant: str = ""

    @property
    def name(self) -> str:
        """The name on the command line, such as sm/bandwidth/64k/touched."""
        size = size_name(self.size).replace(" KiB", "k").replace(" MiB", "m").removesuffix(" B")
        transport = "" if self.part.startswith(self.transport) else self.transport
        fields = [self.part, transport, self.test, size if self.size else "", self.variant]
        return "/".join(filter(None, fields))

    @property
    def title(self) -> str:
        variant = {"": "", "no-batch": " with `--no-batch`"}.get(self.variant, f" ({self.variant})")
        test = "in both directions" if self.test == "both" else self.test
        return f"{size_name(self.size)} {test}{variant}, {UNITS[self.test]}"

    @property
    def ranks(self) -> int:
        return MANY_RANKS if self.test in ("all-to-all", "gather") else 2

    @property
    def is_touched(self) -> bool:
        return self.variant.endswith("touched")

    @property
    def is_registered(self) -> bool:
        """Whether btl uses registered buffers. The peers use heap memory in every row."""
        return self.variant.startswith("registered")

    @property
    def is_plotted(self) -> bool:
        return self.part.endswith("-plots")

    @property
    def seconds(self) -> float:
        """How long a run measures. The shorter it is, the less often the cores move during it."""
        if self.part == "scale":
            # Many ranks on two cores need many time slices to settle.
            return 0.3
        if self.ranks > 2:
            return 0.1
        return 0.01 if self.is_plotted else 0.05

    @property
    def sides(self) -> tuple[str, ...]:
        """Everyone who can run in this row."""
        if self.part == "machine":
            return (BARE_C,)
        if self.part == "mpi":
            return OPEN_MPI_ON_BTL, OPEN_MPI
        if self.variant == "stress":
            return TWO_RANKS, EIGHT_RANKS
        if self.variant == "idle-peers":
            return PLAIN, IDLE_PEERS
        if self.variant == "all-open":
            return PLAIN, ALL_OPEN
        if self.part == "scale":
            return (BTL,)
        if self.part == "openib":
            return BTL, BASELINE, PERFTEST, *([UCX] if self.test == "latency" else [])
        if self.is_registered:
            return BTL, *MPIS
        if self.is_plotted:
            return BTL, BASELINE, *(MPIS if self.size.bit_count() == 1 else ())
        has_raw_ucx = self.size == 8 and not self.is_touched and self.test not in PATTERNS
        return BTL, BASELINE, *MPIS, *([RAW_UCX] if has_raw_ucx else [])


def all_rows() -> Iterator[Row]:
    for transport, sizes in (("sm", SM_SIZES), ("tcp", SIZES[:-1])):
        for variant in ("", "touched"):
            yield from (Row(transport, transport, "latency", size, variant) for size in sizes)
            yield Row(transport, transport, "rate", 8, variant)
            if not variant:
                yield Row(transport, transport, "rate", 8, "no-batch")
            yield from (Row(transport, transport, "bandwidth", size, variant) for size in sizes[1:])
    for test in PATTERNS:
        for variant in ("", "touched"):
            yield from (Row("sm", "sm", test, size, variant) for size in SIZES[:-1])
    for variant in ("registered", "registered-touched"):
        for test in ("latency", "bandwidth"):
            yield from (Row("sm", "sm", test, size, variant) for size in (64 * KIB, MIB))
    yield Row("openib", "openib", "latency", 8)
    yield Row("openib", "openib", "rate", 8)
    yield Row("openib", "openib", "rate", 8, "no-batch")
    yield Row("openib", "openib", "bandwidth", MIB, "put")
    for transport in ("sm", "tcp"):
        yield from (Row("mpi", transport, "latency", size) for size in SIZES[:-1])
        yield Row("mpi", transport, "rate", 8)
        yield from (Row("mpi", transport, "bandwidth", size) for size in SIZES[1:-1])
    for test in ("latency", "bandwidth"):
        yield from (Row("mpi", "sm", test, size, "touched") for size in (64 * KIB, MIB))
    for transport in ("sm", "tcp", "openib"):
        yield Row("scale", transport, "latency", 8, "idle-peers")
    yield Row("scale", "sm", "latency", 8, "all-open")
    yield Row("scale", "sm", "rate", 0, "stress")
    yield Row("scale", "sm", "memory", 0)
    yield from (Row("scale", transport, "load", 0) for transport in ("sm", "tcp", "openib"))
    yield Row("machine", "cache-line", "latency", 8)
    yield Row("machine", "tcp", "latency", 8)
    yield Row("machine", "memcpy", "bandwidth", MIB)
    for transport in ("sm", "tcp"):
        for test in ("latency", "bandwidth"):
            yield from (Row(f"{transport}-plots", transport, test, size) for size in PLOT_SIZES)


def matching(pattern: str) -> list[Row]:
    """The rows of the part of this name, or those whose names match this shell pattern."""
    return [row for row in all_rows() if row.part == pattern or fnmatchcase(row.name, pattern)]


# Who runs in each chosen row.
Plan = dict[Row, list[str]]


def plan(patterns: Sequence[str], contenders: Sequence[str]) -> Plan:
    chosen = {row for pattern in patterns for row in matching(pattern)}
    wanted = {BARE_C, *(side for name in contenders for side in CONTENDERS[name])}
    if BTL in wanted:
        wanted |= {PLAIN, IDLE_PEERS, ALL_OPEN, TWO_RANKS, EIGHT_RANKS}
    sides = {row: [side for side in row.sides if side in wanted] for row in all_rows()}
    return {row: names for row, names in sides.items() if row in chosen and names}


# The bound on btl / best peer, by the row's name.
TARGETS: dict[str, float] = {
    "sm/latency/8": 0.95,
    "sm/rate/8": 2.5,
    "sm/rate/8/no-batch": 1.5,
    "sm/latency/4k": 0.9,
    "sm/latency/64k": 0.9,
    "sm/latency/1m": 0.6,
    "sm/bandwidth/1k": 1.5,
    "sm/bandwidth/4k": 1.5,
    "sm/bandwidth/64k": 2.5,
    "sm/bandwidth/1m": 1.7,
    **{f"sm/latency/{size}/touched": 0.9 for size in ("4k", "64k", "1m")},
    **{f"sm/bandwidth/{size}/touched": 1.3 for size in ("4k", "256k", "1m", "16m")},
    **{row.name: 1.2 for row in all_rows() if row.test in PATTERNS},
    "sm/bandwidth/1m/registered": 2.5,
    "sm/latency/1m/registered": 0.4,
    "tcp/latency/8": 0.9,
    "tcp/rate/8": 15,
    "tcp/latency/1m": 0.9,
    "tcp/bandwidth/1m": 1.4,
    "openib/latency/8": 1.05,
    "openib/rate/8": 10,
    "openib/bandwidth/1m/put": 0.95,
    "mpi/sm/latency/8": 1,
    "mpi/sm/rate/8": 1.2,
    "mpi/sm/latency/64k": 0.7,
    "mpi/sm/bandwidth/64k": 1.5,
    "mpi/sm/bandwidth/1m": 1.5,
}
