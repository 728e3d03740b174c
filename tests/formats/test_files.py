import io
from pathlib import Path

import numpy as np
import pytest

import dlio
from tests.support import answer, assert_read, flip, generate, load, run


def test_a_saved_tensor_is_delivered_as_its_bytes():
    import torch

    Path("data").mkdir()
    for number in range(4):
        torch.save(torch.full((number + 1, 8), number), f"data/{number}.pt")
    assert_read("data", [np.fromfile(f"data/{number}.pt", np.uint8) for number in range(4)])
    assert torch.load(io.BytesIO(load()[3].tobytes())).tolist() == [[3] * 8] * 4


def test_an_empty_file_is_an_empty_sample():
    Path("data").mkdir()
    contents = [b"", b"RIFF", b""]
    for number, content in enumerate(contents):
        Path(f"data/{number}.wav").write_bytes(content)
    assert_read("data", [np.frombuffer(content, np.uint8) for content in contents])


@pytest.mark.parametrize("sections", [{}, {"storage": {"engine": "aiofiles"}}, {"reader": {"odirect": True}}])
def test_generated_files_of_unequal_sizes_are_their_samples(sections):
    paths = generate("files", 6, 1, 5000, record_length_bytes_stdev=2000)
    loaded = load(**sections)
    assert [loaded[number].tobytes() for number in range(6)] == [path.read_bytes() for path in paths]


def test_a_changed_byte_of_a_generated_file_is_named():
    paths = generate("files", 3, 1, 5000, record_length_bytes_stdev=500)
    assert run(reader={"verify": "content"})["train"]["samples"] == 3
    flip(paths[1], 77)
    with pytest.raises(dlio.DlioError, match=f"{paths[1]} .* offset 77"):
        run(reader={"verify": "content"})


def test_ranks_share_the_files():
    generate("files", 6, 1, 100)
    Path("data/dlio-manifest.json").unlink()
    result = answer("run", "dataset.data_folder=data", ranks=2)
    assert (result["train"]["samples"], result["io"]["bytes_read"]) == (6, 600)
