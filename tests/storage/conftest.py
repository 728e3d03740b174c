import pytest

import dlio


@pytest.fixture(autouse=True)
def _brief_pauses(monkeypatch):
    monkeypatch.setattr("dlio.storage.objects.client._FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def on_s3(bucket, proxy):
    """Make a workload whose dataset is `data` in the bucket, behind the proxy unless it is to be `direct`."""

    def make(place="data", *, direct=False, options=None, **sections):
        keys = bucket.keys(None if direct else proxy.endpoint, **(options or {}))
        return dlio.load_workload(None, sections | keys | {"dataset.data_folder": f"{bucket.url}/{place}"})

    return make
