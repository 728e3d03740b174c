import csv
import io
import math
import random
from decimal import Decimal
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlio._native import csvtext
from dlio._native.columns import LENGTH, table
from dlio.errors import CorruptDataError


def parse(row, columns, is_text=b""):
    """Alone, the end of a row is parsed field by field. With more behind it in the buffer, it goes in blocks.

    Both, at every level of vector instructions, must have the same outcome.
    """
    outcomes = []
    for text, level in product((row, row + b"-9," * 50), range(csvtext.BEST_LEVEL + 1)):
        pieces = table(1)
        samples = table(1)
        out = np.empty(columns)
        pieces[0, LENGTH] = len(row)
        samples[0, LENGTH] = out.nbytes
        try:
            csvtext.Parser(is_text, level).decode(samples, pieces, np.frombuffer(text, np.uint8), out.view(np.uint8))
            outcomes.append(out.tobytes())
        except CorruptDataError as error:
            outcomes.append(error.args)
    assert len(set(outcomes)) == 1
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


def test_numbers_beside_a_tie_are_rounded_correctly():
    draw = random.Random(0)
    fields = []
    for _ in range(20_000):
        value = math.ldexp(1 + draw.random(), draw.choice([draw.randint(-1000, 1000), draw.randint(45, 63)]))
        tie = Decimal(value) + Decimal(math.ulp(value)) / 2
        fields.append(format(tie, f".{draw.randint(15, 18)}e"))
    assert_parsed_as_python_does(fields)


@pytest.mark.parametrize(
    "style", ["", " .4f", ".0f", ".2f", ".6f", ".12f", ".6e", ".18e", "+.22E", "g", "8.3f", ".150f"]
)
def test_rows_of_any_width_in_one_style(style):
    rng = np.random.default_rng(0)
    for columns in [*range(1, 42), 511, 512, 513, 1024, 1100]:
        values = rng.normal(size=columns) * 10.0 ** rng.integers(-5, 5, columns)
        assert_parsed_as_python_does([format(value, style) for value in values.tolist()])


def test_a_number_with_wrong_characters_is_damage_wherever_python_refuses_it():
    draw = random.Random(0)
    for _ in range(10_000):
        style = draw.choice([".3f", ".9f", ".2e", ".18e", ""])
        fields = [format(draw.gauss(0, 50), style) for _ in range(draw.randint(5, 18))]
        place = draw.randrange(len(fields))
        characters = list(fields[place][: draw.choice([1, 3, 30, 30])])
        for _ in range(draw.randint(1, 2)):
            characters.insert(draw.randint(0, len(characters)), draw.choice("..eE+-0/:uU "))
        fields[place] = "".join(characters)
        try:
            float(fields[place])
        except ValueError:
            with pytest.raises(CorruptDataError) as caught:
                parse(",".join(fields).encode(), len(fields))
            assert caught.value.offset == sum(len(field) + 1 for field in fields[:place])
        else:
            assert_parsed_as_python_does(fields)


def test_any_other_byte_is_found_among_numbers():
    for byte, place in product(range(256), [0, 15, 255, 300, 511, 599]):
        text = bytearray(b"-1.5e+3,9E0\r\n" * 47)[:600]
        text[place] = byte
        assert csvtext.has_only_numbers(text) == (byte in b"0123456789.,+-eE\r\n")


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


@pytest.mark.parametrize("fields", [3, 8, 9, 512, 513])
@pytest.mark.parametrize(("extra", "word"), [(-1, "more"), (1, "fewer")])
def test_the_count_of_fields_is_checked(fields, extra, word):
    with pytest.raises(CorruptDataError, match=word):
        parse(b",".join([b"1"] * fields) + b"\n", fields + extra)


@given(st.text('a,"\n', max_size=40), st.integers(1, 9))
def test_rows_are_found_where_the_csv_module_finds_them(text, block):
    finder = csvtext.RowFinder()
    data = text.encode()
    starts = [at for i in range(0, len(data), block) for at in finder.find(data[i : i + block], i).tolist()]
    found = [next(csv.reader(io.StringIO(text[at:], newline=""))) for at in starts]
    rows = csv.reader(io.StringIO(text, newline=""))
    lines = text.split("\n")
    assert found == [row for row in rows if any(row) or '"' in lines[rows.line_num - 1]]
