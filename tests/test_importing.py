import gc
import subprocess
import sys

import pytest

from dlio.importing import collector_paused


@pytest.mark.parametrize("before", ["pass", "gc.disable()", "gc.freeze()"])
def test_the_library_leaves_the_collector_as_it_was(before):
    program = f"""if True:
        import gc, dlio
        {before}
        state = gc.isenabled(), bool(gc.get_freeze_count())
        dlio.load_workload(), dlio.Loader
        assert (gc.isenabled(), bool(gc.get_freeze_count())) == state
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_collector_runs_again_after_a_failure():
    with pytest.raises(ImportError), collector_paused():
        raise ImportError
    assert gc.isenabled()
