"""XLITE_AUTOLOAD and XLITE_STRICT, with which an unedited program runs on XLA."""

import pytest
from support import run_python, run_script

UNEDITED = """
import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, run_tests

class TestOnes(TestCase):
    def test_sum(self, device):
        self.assertEqual(torch.ones(3, device=device).sum().item(), 3)
        print("passed on", device)

instantiate_device_type_tests(TestOnes, globals())
run_tests()
"""


def test_a_test_file_that_never_names_xlite_runs_on_it(tmp_path):
    (path := tmp_path / "test_ones.py").write_text(UNEDITED)
    # Where CI is set, PyTorch's runner wants a package for its XML reports.
    assert "passed on xlite:0" in run_python(path, XLITE_AUTOLOAD="1", CI="")


def test_installing_alone_changes_nothing():
    script = """
        import sys, torch
        print(sorted({"_torch_xlite_autoload", "torch_xlite", "jax"} & sys.modules.keys()))
        print(hasattr(torch, "xlite"), torch._C._get_privateuse1_backend_name())
    """
    printed = run_script(script, XLITE_AUTOLOAD="")
    assert printed.splitlines() == ["['_torch_xlite_autoload']", "False privateuseone"]


def test_the_package_may_still_be_imported_first():
    script = "import torch_xlite, torch; print(torch.ones(2).to('xlite').device)"
    assert run_script(script, XLITE_AUTOLOAD="1").strip() == "xlite:0"


@pytest.mark.parametrize(("value", "interpreted"), [("1", 0), ("", 6)])
def test_a_whole_process_can_be_strict(value, interpreted):
    script = """
        import torch, torch_xlite
        for size in range(2, 8):
            assert torch.ones(size, device="xlite").sum().item() == size
        print(torch.xlite.metrics().interpreted)
    """
    assert int(run_script(script, XLITE_STRICT=value)) == interpreted
