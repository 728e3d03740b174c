import pytest

from tests.report.conftest import result  # noqa: F401
from tests.web.support import Api, end_jobs


@pytest.fixture
def api(tmp_path, monkeypatch):
    """The application on the folder `study`, which is the current one. What is beside it is out of bounds."""
    (tmp_path / "study").mkdir()
    monkeypatch.chdir("study")
    yield Api()
    end_jobs(tmp_path / "study")
