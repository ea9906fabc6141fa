"""Runs each contender once and reads its figures.

Every function returns (test, bytes, value) rows: latency in microseconds for half a round trip,
bandwidth in MB/s, and rate in million messages a second.
"""
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("BTL_")}
ENVIRONMENT.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
MIB = 1 << 20


def run(command, timeout=300, **variables):
    command = [str(word) for word in command]
    done = subprocess.run(command, env={**ENVIRONMENT, **variables}, text=True, capture_output=True,
                          stdin=subprocess.DEVNULL, timeout=timeout)
    if done.returncode:
        sys.exit(f"compare: {shlex.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def csv_rows(text):
    rows = (line.split(",") for line in text.splitlines() if line.count(",") == 2)
    return [(test, int(size), float(value)) for test, size, value in rows]


def json_rows(text):
    rows = (json.loads(line) for line in text.splitlines() if line.startswith("{"))
    return [(row["test"], row["bytes"], row["value"]) for row in rows]


def ucx_figures(text):
    """The last row of ucx_perftest -v: overall latency is its fourth field and overall rate its last."""
    fields = [line for line in text.splitlines() if re.fullmatch(r"[\d.,\s]+", line) and "," in line][-1].split(",")
    return float(fields[3]), float(fields[-1]) / 1e6


def perftest_row(text, size):
    return [float(field) for field in re.findall(rf"^\s*{size}\s+\d.*$", text, re.M)[-1].split()]


def both_ends(server, client):
    """A shell line that runs a server on core 0 and, once it listens on port 13337, its client on core 1."""
    return (f"timeout 120 taskset -c 0 {server} >/dev/null 2>&1 & "
            "while kill -0 $! 2>/dev/null && [ -z \"$(ss -Hltn sport = 13337)\" ]; do sleep 0.05; done; "
            f"timeout 120 taskset -c 1 {client}; wait")


class Contenders:
    def __init__(self, paths):
        self.paths = paths

    def versions(self):
        def number(text):
            return re.search(r"\d+(\.\d+)+", text).group()

        perftest = subprocess.run(["ib_send_lat", "--version"], text=True, capture_output=True).stdout
        return {
            "btl": number(run([self.paths.harness, "--version"])),
            "Open MPI": number(run([self.paths.mpirun, "--version"])),
            "UCX": number(run([self.paths.ucx / "ucx_info", "-v"])),
            "perftest": number(perftest),
        }

    def harness(self, command, transport, sizes, seconds, *flags):
        allowed = ["--btl", transport] if transport else []
        return [self.paths.harness, command, *allowed, "--json", "--seconds", seconds,
                "--sizes", ",".join(map(str, sizes)), *flags]

    def btl(self, transport, sizes, seconds, touch=False, commands=("pingpong", "stream")):
        flags = ["--touch"] if touch else []
        lines = (self.harness(command, transport, sizes, seconds, *flags) for command in commands)
        return [row for line in lines for row in json_rows(run(line))]

    def btl_latency(self, transport, *flags):
        return json_rows(run(self.harness("pingpong", transport, [8], 0.3, *flags)))

    def open_mpi(self, transport, sizes, seconds, touch=False):
        # Open MPI 4 calls its shared-memory BTL vader.
        shared = "sm" if self.paths.mpirun.name == "mpirun" else "vader"
        choice = {"sm": f"self,{shared}", "tcp": "self,tcp --mca btl_tcp_if_include lo"}[transport]
        return self._mpi(f"--mca pml ob1 --mca btl {choice}", sizes, seconds, touch)

    def open_mpi_on_ucx(self, transport, sizes, seconds, touch=False):
        choice = {"sm": "sm,self", "tcp": "tcp,self -x UCX_NET_DEVICES=lo"}[transport]
        ucx = "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any"
        return self._mpi(f"{ucx} -x UCX_TLS={choice}", sizes, seconds, touch)

    def _mpi(self, options, sizes, seconds, touch):
        command = [self.paths.mpirun, "-n", 2, "--bind-to", "core", *options.split(),
                   self.paths.programs / "mpi-bench", seconds, *sizes]
        return csv_rows(run(command, TOUCH=str(int(touch))))

    def _ucx_line(self, options):
        command = f"{shlex.quote(str(self.paths.ucx / 'ucx_perftest'))} -p 13337 -s 8 -f -v {options}"
        return both_ends(command, f"{command} 127.0.0.1")

    def raw_ucx(self, transport, test):
        """UCX's transport layer, which like a BTL does no tag matching."""
        where = {"sm": "-x posix -d memory -n 2000000", "tcp": "-x tcp -d lo -n 20000"}[transport]
        name, field = {"latency": ("am_lat", 0), "rate": ("am_bw", 1)}[test]
        return [(test, 8, ucx_figures(run(["bash", "-c", self._ucx_line(f"-t {name} {where}")]))[field])]

    def floor(self):
        return csv_rows(run([self.paths.programs / "floor"]))

    def soft_roce(self, rounds):
        """Runs all rounds in one boot, and returns (contender, rows) for each run."""
        def perftest(program, options):
            command = f"{program} -d rxe0 -x 1 -F -p 13337 {options}"
            return both_ends(command, f"{command} 10.77.0.1")

        def btl(command, size, *flags):
            return shlex.join(map(str, self.harness(command, "openib", [size], 1, *flags)))

        # Each with what reads its output. perftest's megabyte is 2^20 bytes.
        steps = [
            ("btl", btl("pingpong", 8), json_rows),
            ("ib_send_lat", perftest("ib_send_lat", "-s 8 -n 8000"),
             lambda text: [("latency", 8, perftest_row(text, 8)[5])]),
            ("UCX", "export UCX_TLS=rc_verbs,ud_verbs,self; " + self._ucx_line("-t ucp_am_lat -n 6000 -w 500"),
             lambda text: [("latency", 8, ucx_figures(text)[0])]),
            ("btl", btl("stream", 8), json_rows),
            ("ib_send_bw", perftest("ib_send_bw", "-s 8 -n 20000 -N"),
             lambda text: [("rate", 8, perftest_row(text, 8)[4])]),
            ("btl", btl("stream", MIB, "--op", "put"), json_rows),
            ("ib_write_bw", perftest("ib_write_bw", f"-s {MIB} -n 128 -t 64 -N"),
             lambda text: [("bandwidth", MIB, perftest_row(text, MIB)[3] * MIB / 1e6)]),
        ] * rounds
        # Once only: 65 ranks take a minute to start here.
        idle = [sys.executable, "-B", __file__, self.paths.harness]
        steps += [
            ("plain", btl("pingpong", 8), json_rows),
            ("63 idle peers", btl("pingpong", 8, "--idle-peers", 63), json_rows),
            ("at rest", shlex.join(map(str, idle)), csv_rows),
        ]
        script = "\n".join(f"({line}); echo '=====' " for _, line, _ in steps)
        output = run([self.paths.root / "scripts/rxe-guest", script], timeout=3600, RXE_TIMEOUT="3000")
        results = []
        for (name, line, read), text in zip(steps, output.split("=====")):
            try:
                results.append((name, read(text) or [][0]))
            except IndexError:
                sys.exit(f"compare: no figure from {line}:\n{text}")
        return results

    def stress_rate(self, ranks):
        command = ["taskset", "-c", "0,1", self.paths.harness, "stress", "--btl", "sm", "-n", ranks,
                   "--seconds", 1, "--mix", "small", "--json"]
        return json.loads(run(command).splitlines()[-1])["rate"]

    def _launch(self, command, ranks, ready):
        """Starts the harness, and returns it and its ranks' ids once `ready` holds for each."""
        launcher = subprocess.Popen([str(word) for word in command], env=ENVIRONMENT,
                                    stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while launcher.poll() is None:
            time.sleep(0.2)
            lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
            children = [int(pid) for children in lists for pid in children.read_text().split()]
            started = [pid for pid in children if ready(pid)]
            if len(started) == ranks:
                return launcher, started
        sys.exit(f"compare: {shlex.join(map(str, command))} ended too early")

    def shared_memory(self, ranks):
        """The most MiB of shared memory that a rank maps, its peers' rings included."""
        def rings(pid):
            lines = (line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "btl-sm" in line)
            spans = (line.split()[0].split("-") for line in lines)
            return [int(end, 16) - int(start, 16) for start, end in spans]

        command = [self.paths.harness, "stress", "--btl", "sm", "-n", ranks, "--seconds", 60, "--mix", "small,large"]
        launcher, pids = self._launch(command, ranks, lambda pid: len(rings(pid)) >= 3 * (ranks - 1))
        most = max(sum(rings(pid)) for pid in pids)
        launcher.terminate()
        launcher.wait()
        return most / MIB

    def idle_load(self, transport, start_up=0.1):
        """The percentage of a core that a rank uses in `wait` while its partner is paused."""
        def cpu_seconds(pid):
            tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
            return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

        command = self.harness("pingpong", transport, [8], 60)
        launcher, (waiting, paused) = self._launch(command, 2, lambda pid: cpu_seconds(pid) > start_up)
        os.kill(paused, signal.SIGSTOP)
        before, seconds = cpu_seconds(waiting), 2
        time.sleep(seconds)
        used = cpu_seconds(waiting) - before
        os.kill(paused, signal.SIGCONT)
        launcher.terminate()
        launcher.wait()
        return 100 * used / seconds


if __name__ == "__main__":
    # How soft_roce measures a node at rest inside its guest.
    print(f"load,0,{Contenders(SimpleNamespace(harness=sys.argv[1])).idle_load('openib', start_up=3)}")
