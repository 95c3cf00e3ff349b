"""The cache of programs on disk. Forgetting the loaded ones stands for a new process."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import torch
from support import TestCase, forget_programs, instantiate, run_script

from torch_xlite.compiler import disk

SCRIPT = """
    import torch, torch_xlite
    x = torch.tensor([[4.0, 2], [2, 5]], device="xlite")
    rows = x[torch.tensor([0, 1], device="xlite") * 1]
    print(torch.linalg.cholesky_ex(rows).L.tolist(), end=" ")
    print(torch.xlite.metrics().compiles, torch.xlite.metrics().disk_cache_hits)
"""


class TestDiskCache(TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()), "cache")
        self.enterContext(mock.patch.dict(os.environ, XLITE_CACHE_DIR=str(self.folder)))

    def start(self, device, size=3):
        """Whether a program that nothing has loaded is compiled, and whether it is read."""
        forget_programs()
        torch.xlite.reset_metrics()
        self.assertEqual((torch.ones(size, device=device) * 3).sum().item(), 3 * size)
        metrics = torch.xlite.metrics()
        return metrics.compiles, metrics.disk_cache_hits

    def test_a_second_start_compiles_nothing(self, device):
        self.assertEqual(self.start(device), (1, 0))
        self.assertEqual(self.start(device), (0, 1))
        self.assertEqual(self.start(device, size=4), (1, 0))
        self.assertEqual(self.folder.stat().st_mode & 0o777, 0o700)

    def test_racing_processes_share_it(self, device):
        self.enterContext(mock.patch.dict(os.environ, XLITE_STRICT="1"))
        with ThreadPoolExecutor(2) as pool:
            for output in pool.map(run_script, [SCRIPT] * 2):
                self.assertIn("[[2.0, 0.0], [1.0, 2.0]]", output)
        self.assertEqual(run_script(SCRIPT).strip(), "[[2.0, 0.0], [1.0, 2.0]] 0 1")

    def test_a_stored_program_keeps_its_checks(self, device):
        for _ in range(2):
            forget_programs()
            with self.assertRaisesRegex(RuntimeError, "ZeroDivisionError"):
                (7 // torch.zeros(2, dtype=torch.int64, device=device)).cpu()
        self.assertEqual(torch.xlite.metrics().disk_cache_hits, 1)

    def test_a_damaged_file_is_replaced(self, device):
        self.start(device)
        (file,) = self.folder.iterdir()
        good = file.read_bytes()
        for damaged in (b"", good[:100], good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]):
            file.write_bytes(damaged)
            self.assertEqual(self.start(device), (1, 0))
            self.assertEqual(self.start(device), (0, 1))

    def test_a_file_under_another_name_is_not_loaded(self, device):
        self.start(device, size=3)
        (first,) = self.folder.iterdir()
        self.start(device, size=4)
        (second,) = set(self.folder.iterdir()) - {first}
        shutil.copy(first, second)
        self.assertEqual(self.start(device, size=4), (1, 0))

    def test_less_optimized_programs_are_kept_apart(self, device):
        for name, value in [
            ("jax_disable_most_optimizations", True),
            ("jax_optimization_level", "O0"),
        ]:
            before = jax.config.values[name]
            jax.config.update(name, value)
            try:
                self.assertEqual(self.start(device), (1, 0))
            finally:
                jax.config.update(name, before)
        self.assertEqual(self.start(device), (1, 0))

    def test_programs_for_other_cores_are_kept_apart(self, device):
        self.start(device)
        self.addCleanup(disk._environment.cache_clear)
        with mock.patch("os.sched_getaffinity", return_value=os.sched_getaffinity(0) | {4096}):
            disk._environment.cache_clear()
            self.assertEqual(self.start(device), (1, 0))
        disk._environment.cache_clear()
        threads = torch.get_num_threads()
        torch.set_num_threads(threads + 1)
        try:
            self.assertEqual(self.start(device), (1, 0))
        finally:
            torch.set_num_threads(threads)
        self.assertEqual(self.start(device), (0, 1))

    def test_another_version_or_processor_does_not_load_it(self, device):
        self.start(device)
        self.addCleanup(disk._environment.cache_clear)
        for name, other in [
            ("jaxlib.__version__", "0.0.1"),
            ("torch_xlite._compat.hardware_fingerprint", lambda device: "another"),
        ]:
            disk._environment.cache_clear()
            with mock.patch(name, other):
                self.assertEqual(self.start(device), (1, 0))

    def test_nothing_that_others_could_write_is_loaded(self, device):
        self.start(device)
        (file,) = self.folder.iterdir()
        file.chmod(0o666)
        self.assertEqual(self.start(device), (1, 0))
        self.folder.chmod(0o777)
        self.assertEqual(self.start(device), (1, 0))
        self.folder.chmod(0o700)
        with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
            self.assertEqual(self.start(device), (1, 0))
        self.assertEqual(self.start(device), (0, 1))

    def test_a_folder_that_cannot_be_written_costs_only_the_compile(self, device):
        with mock.patch("tempfile.NamedTemporaryFile", side_effect=OSError(28, "No space left")):
            self.assertEqual(self.start(device), (1, 0))
        self.folder.rmdir()
        self.folder.write_text("not a folder")
        self.assertEqual(self.start(device), (1, 0))

    def test_it_is_bounded_and_deletes_only_its_own_files(self, device):
        self.start(device)
        (self.folder / "notes.txt").write_text("mine")
        with mock.patch.object(disk, "MAX_FILES", 2):
            for size in (4, 5, 6):
                self.start(device, size)
            self.assertEqual(len(list(self.folder.glob("*.xlite"))), 2)
            self.assertEqual(self.start(device, 6), (0, 1))
        self.assertEqual((self.folder / "notes.txt").read_text(), "mine")

    def test_an_empty_setting_turns_it_off(self, device):
        with mock.patch.dict(os.environ, XLITE_CACHE_DIR=""):
            self.assertEqual([self.start(device), self.start(device)], [(1, 0), (1, 0)])


instantiate(TestDiskCache, globals())
