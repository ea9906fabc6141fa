"""The component on soft-RoCE, with one rank in each of two guests."""

import os
import re
import unittest

import mpi4py_suite
import outside
import test_host
from jobs import IS_QUICK, between_guests, say, stock


class SoftRoce(test_host.Cases):
    def test_own_programs(self) -> None:
        names = ["any_source", "windows"] + (
            [] if IS_QUICK else ["all_pairs", "strided", "threads"]
        )
        for name in names:
            with self.subTest(case=name):
                self.passes_quietly(name, 2, between_guests())

    def test_a_buffer_that_is_used_again_is_not_registered_again(self) -> None:
        output = self.passes("reuse", 2, [*between_guests(), *test_host.VERBOSE])
        self.assertIn("reaches rank 1 on guest2 over openib", output)
        counts = re.findall(r"openib: .* one_sided=(\d+) .*\bregistrations=(\d+)", output)
        self.assertEqual(len(counts), 2, output)
        for gets, registrations in counts:
            # Each of the two mappings, for one direction and then for both.
            self.assertTrue(int(gets) >= 29 and int(registrations) <= 8, output)

    def test_netpipe(self) -> None:
        sizes = outside.netpipe(between_guests(), 1 << (18 if IS_QUICK else 22))
        say(f"NetPIPE on openib: {sizes} sizes passed")

    @unittest.skipIf(IS_QUICK, "it is slow under emulation")
    def test_mpi4py(self) -> None:
        names = mpi4py_suite.modules(os.environ.get("MPI_TEST_MODULES", "_(p2p|cco|rma|win)"))
        ours = [*between_guests(), "-n", 2]
        failures = mpi4py_suite.compare("mpi4py on openib", ours, [*ours, *stock("tcp")], names)
        self.assertEqual(failures, [])
