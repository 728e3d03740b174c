import pytest
from hypothesis import given, strategies

from dlio.encoding import decode_text

WORKLOAD = "workflow: {generate_data: Yes}\r\ndataset:\r\n  format: NPZ\r\n  data_folder: ~/%s\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("word", ["größe", "données", "año", "€", "é", "café_“x”", "a+b-c"])
def test_text_as_editors_save_it(word, encoding):
    for text in (word, f"a: {word}", WORKLOAD % word):
        assert decode_text(text.encode(encoding)) == text


@given(strategies.text(strategies.characters(codec="utf-8", exclude_characters="\ufeff")))
def test_utf_8_is_never_taken_for_another_encoding(text):
    assert decode_text(text.encode()) == text


@given(strategies.binary())
def test_any_bytes_give_text(data):
    assert isinstance(decode_text(data), str)
