import psutil
import pytest


@pytest.fixture(autouse=True)
def _no_process_is_left(tmp_path):
    """Every process that a test starts inherits its working directory."""
    yield
    everyone = psutil.process_iter(["cwd"])
    left = [one for one in everyone if (one.info["cwd"] or "").startswith(str(tmp_path)) and one != psutil.Process()]
    _, alive = psutil.wait_procs(left, timeout=5)
    alive = [one for one in alive if one.status() != psutil.STATUS_ZOMBIE]
    for process in alive:
        process.kill()
    assert not alive
