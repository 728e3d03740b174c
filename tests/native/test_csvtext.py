import csv
import io
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio._native import csvtext
from dlio._native.columns import LENGTH, table
from dlio.errors import CorruptDataError


def parse(row, columns, is_text=b""):
    """Alone, the end of a row is parsed field by field. With more behind it in the buffer, it goes in blocks."""
    outcomes = []
    for text in (row, row + b"9," * 50):
        pieces = table(1)
        samples = table(1)
        out = np.empty(columns)
        pieces[0, LENGTH] = len(row)
        samples[0, LENGTH] = out.nbytes
        try:
            csvtext.parse(np.frombuffer(text, np.uint8), pieces, samples, out.view(np.uint8), is_text)
            outcomes.append(out.tobytes())
        except CorruptDataError as error:
            outcomes.append(error.args)
    assert outcomes[0] == outcomes[1]
    if isinstance(outcomes[0], tuple):
        raise CorruptDataError(*outcomes[0])
    return out


def assert_parsed_as_python_does(fields):
    assert parse(",".join(fields).encode(), len(fields)).tobytes() == np.array(list(map(float, fields))).tobytes()


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=8), st.sampled_from(["", ".18e", ".6f", ".3G"]))
def test_any_float_is_rounded_correctly(values, style):
    assert_parsed_as_python_does([format(value, style) for value in values])


def test_long_digit_strings_are_rounded_correctly():
    draw = random.Random(0)
    fields = []
    for _ in range(200_000):
        digits = str(draw.randrange(10 ** draw.randint(1, 21)))
        point = draw.randint(0, len(digits))
        fields.append(f"{draw.choice(['', '-', '+'])}{digits[:point]}.{digits[point:]}e{draw.randint(-12, 12)}")
    ties = [str(2**53 + 1), str(2**53 + 3), str(2**63 + 2**10), "0." + "0" * 30 + "1", "1e-400", "1e400", "-0"]
    assert_parsed_as_python_does(fields + ties)


def test_every_length_and_place_of_the_point():
    draw = random.Random(0)
    fields = []
    for length in [*range(1, 20)] * 50:
        digits = "".join(draw.choices("0123456789", k=length))
        shapes = [digits, "9" * length, *(f"{digits[:point]}.{digits[point:]}" for point in range(length + 1))]
        fields += [draw.choice(["", "-"]) + shape for shape in shapes]
    draw.shuffle(fields)
    assert_parsed_as_python_does(fields)


@given(st.lists(st.sampled_from(["1.5", "-20", "3e2", "", " 4", "word", "7", '"a,5,b"']), min_size=1, max_size=60))
def test_columns_of_text_are_passed_over(fields):
    fields = [*fields, "1"]
    is_text = [field in ("word", "7", '"a,5,b"') for field in fields]
    wanted = [float(field or "nan") for field, text in zip(fields, is_text, strict=True) if not text]
    np.testing.assert_array_equal(parse(",".join(fields).encode(), len(wanted), bytes(is_text)), wanted)


def test_missing_quoted_and_padded_values():
    values = parse(b',NA,null,nan,"2.5", 3 ,-inf,\r\n', 8)
    np.testing.assert_array_equal(values, [np.nan] * 4 + [2.5, 3, -np.inf, np.nan])


@pytest.mark.parametrize(
    "field", [b"abc", b"1e", b"-", b".", b"-.", b"1.2.3", b"0x10", b"1 2", b"1\0", b"--1", b"1-", b"1/", b"1:", b"\xff"]
)
def test_other_text_is_damage_at_its_offset(field):
    with pytest.raises(CorruptDataError) as caught:
        parse(b"1.5," + field + b",22222222", 3)
    assert caught.value.offset == 4


@pytest.mark.parametrize(("columns", "word"), [(2, "more"), (4, "fewer")])
def test_the_count_of_fields_is_checked(columns, word):
    with pytest.raises(CorruptDataError, match=word):
        parse(b"1,2,3\n", columns)


@given(st.text('a,"\n', max_size=40), st.integers(1, 9))
def test_rows_are_found_where_the_csv_module_finds_them(text, block):
    finder = csvtext.RowFinder()
    data = text.encode()
    starts = [at for i in range(0, len(data), block) for at in finder.find(data[i : i + block], i).tolist()]
    found = [next(csv.reader(io.StringIO(text[at:], newline=""))) for at in starts]
    rows = csv.reader(io.StringIO(text, newline=""))
    lines = text.split("\n")
    assert found == [row for row in rows if any(row) or '"' in lines[rows.line_num - 1]]
