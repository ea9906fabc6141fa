"""The component on one host, and between two network namespaces."""

import os
import re
import shutil
import subprocess
import unittest

import jobs
import mpi4py_suite
import outside
from jobs import COMPONENT, IS_QUICK, PROGRAMS, ROOT, Ended, Words, mca, over, say, stock

TRANSPORTS = ("sm", "tcp")
VERBOSE = mca("btl_base_verbose", 1)
PATH_VARIABLE = "OMPI_MCA_opal_mca_base_component_path"


def case(name: str, ranks: int, options: Words = (), **variables: str) -> Ended:
    with jobs.scratch() as folder:
        command = [*options, "-n", ranks, PROGRAMS / "cases", name, folder]
        return jobs.launch(command, folder, **variables)


class Cases(unittest.TestCase):
    def passes(self, name: str, ranks: int, options: Words = (), **variables: str) -> str:
        ended = case(name, ranks, options, **variables)
        self.assertEqual((ended.status, ended.output.count(" passed\n")), (0, ranks), ended.output)
        return ended.output

    def passes_quietly(self, name: str, ranks: int, options: Words = ()) -> None:
        self.assertNotRegex(self.passes(name, ranks, options), r"(?m)^\[(ompi|btl|sm|tcp|connect)]")


class OwnPrograms(Cases):
    def test_pairs(self) -> None:
        names = ["send_then_compute", "all_pairs", "flood", "strided", "threads", "windows"]
        names += ["many_puts", *(["sessions"] if jobs.VERSION.startswith("5.") else [])]
        for transport in TRANSPORTS:
            for name in names:
                with self.subTest(transport=transport, case=name):
                    self.passes_quietly(name, 2, [*over(transport), "--bind-to", "none"])

    def test_shared_memory_needs_only_one_side_to_be_inside_mpi(self) -> None:
        self.passes_quietly("overlap", 2)

    def test_long_messages_are_copied_once_or_else_through_the_ring(self) -> None:
        self.assertRegex(self.passes("reuse", 2, VERBOSE), r"sm: .* single_copies=30\b")
        output = self.passes("reuse", 2, [*VERBOSE, *mca("btl_rs_sm_single_copy", "false")])
        self.assertNotIn("single_copies", output)

    def test_32_ranks(self) -> None:
        for transport in TRANSPORTS:
            with self.subTest(transport=transport):
                self.passes_quietly("all_pairs", 32, over(transport))

    def test_two_hosts(self) -> None:
        with jobs.second_host() as hosts:
            self.passes_quietly("any_source", 4, hosts)
            self.passes_quietly("windows", 4, hosts)
            output = self.passes("all_pairs", 4, [*hosts, *VERBOSE])
        self.assertRegex(output, r"rank 0: reaches rank 1 on \S+ over sm")
        self.assertRegex(output, r"rank 0: reaches rank 2 on second over tcp \(.*sm: ")

    def test_a_killed_rank_ends_the_job_with_our_message(self) -> None:
        for transport in TRANSPORTS:
            with self.subTest(transport=transport):
                shell = ["sh", "-c", '"$0" killed; sleep 600', PROGRAMS / "cases"]
                ended = jobs.run([*over(transport), "-n", 2, *shell])
                self.assertNotIn(ended.status, (0, None), ended.output)
                told = rf"rank 0 can no longer communicate with rank 1: .* on {transport}: "
                self.assertRegex(ended.output, told)


class Settings(Cases):
    def test_ompi_info_lists_every_parameter(self) -> None:
        listing = subprocess.check_output(
            ["ompi_info", "--parsable", "--param", "btl", "rs"],
            env={**os.environ, "BTL_TCP_MAX_RAILS": "3"},
            text=True,
        )
        names = re.findall(r"(?m)^\| `(\w+\.\w+)` ", (ROOT / "docs/parameters.md").read_text())
        self.assertGreater(len(names), 50)
        for name in names:
            self.assertIn(f":btl_rs_{name.removeprefix('btl.').replace('.', '_')}:value:", listing)
        self.assertIn(":btl_rs_tcp_max_rails:value:3\n", listing)

    def test_variables_count_and_mca_parameters_override_them(self) -> None:
        self.assertIn("over tcp", self.passes("any_source", 2, VERBOSE, BTL_TRANSPORTS="tcp"))
        options = [*VERBOSE, *over("sm")]
        self.assertIn("over sm", self.passes("any_source", 2, options, BTL_TRANSPORTS="tcp"))

    def test_a_bad_value_is_named_once_and_as_text(self) -> None:
        ended = case("any_source", 3, mca("btl_rs_sm_ring_size", "%n%s"))
        self.assertNotIn(ended.status, (0, None), ended.output)
        self.assertEqual(len(re.findall(r"cannot start .*%n%s", ended.output)), 1, ended.output)
        self.assertIn("sm.ring_size", ended.output)

    def test_it_works_beside_the_stock_btls_and_without_rdma(self) -> None:
        self.passes_quietly("all_pairs", 2, mca("btl", stock("sm")[2] + ",rs"))
        self.passes_quietly("all_pairs", 2, mca("btl_rs_flags", "send,put"))


class Installing(Cases):
    def test_the_one_command_prints_nothing_of_its_own(self) -> None:
        plain = {name: value for name, value in os.environ.items() if "OMPI_MCA_" not in name}
        for options, is_used in (([], True), (stock("sm"), False)):
            command = [*VERBOSE, *options, "--oversubscribe", "-n", "2", str(PROGRAMS / "cases")]
            done = subprocess.run(
                [ROOT / "scripts/mpirun", *command, "any_source"],
                env=plain,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=900,
                check=True,
            )
            self.assertEqual(sorted(done.stdout.splitlines()), ["rank 0 passed", "rank 1 passed"])
            self.assertEqual("reaches rank 1" in done.stderr, is_used, done.stderr)

    def test_installed_for_one_user_it_needs_no_path(self) -> None:
        with jobs.scratch() as home:
            folder = home / ".openmpi/components"
            subprocess.check_output([ROOT / "scripts/ompi-component", "--into", folder])
            path = {PATH_VARIABLE: "SYSTEM_DEFAULT:USER_DEFAULT"}
            self.passes("any_source", 2, HOME=str(home), **path)

    def test_built_for_another_release_it_declines(self) -> None:
        series = jobs.VERSION[:3].encode()
        with jobs.scratch() as folder:
            if other := os.environ.get("MPI_TEST_OTHER_COMPONENT"):
                shutil.copytree(other, folder, dirs_exist_ok=True)
            else:
                gate = (COMPONENT / "mca_btl_rs.so").read_bytes()
                (folder / "mca_btl_rs.so").write_bytes(gate.replace(series + b".", b"3.0."))
            ended = case("any_source", 2, **{PATH_VARIABLE: f"{folder}:SYSTEM_DEFAULT"})
        self.assertNotIn(ended.status, (0, None), ended.output)
        told = f"and this is {jobs.VERSION}.\n  It is not used, because the releases differ"
        self.assertEqual(ended.output.count(told), 1, ended.output)
        self.assertNotIn("signal", ended.output)


class OtherPeoples(unittest.TestCase):
    def test_netpipe(self) -> None:
        for transport in TRANSPORTS:
            sizes = outside.netpipe(over(transport), 8 << 20)
            say(f"NetPIPE on {transport}: {sizes} sizes passed")

    def test_hpcc(self) -> None:
        for transport in TRANSPORTS[:1] if IS_QUICK else TRANSPORTS:
            for ranks in (2,) if IS_QUICK else (2, 3):
                outside.hpcc(over(transport), ranks)
                say(f"hpcc on {transport} with {ranks} ranks: passed")

    def test_mpi4py(self) -> None:
        pattern = "p2p_obj$|cco_obj$|rma|threads" if IS_QUICK else ""
        names = mpi4py_suite.modules(os.environ.get("MPI_TEST_MODULES", pattern))
        for transport in TRANSPORTS:
            for ranks in (2,) if IS_QUICK else (2, 3):
                with self.subTest(transport=transport, ranks=ranks):
                    ours, theirs = ([*it(transport), "-n", ranks] for it in (over, stock))
                    title = f"mpi4py on {transport} with {ranks} ranks"
                    self.assertEqual(mpi4py_suite.compare(title, ours, theirs, names), [])
