"""CSV as people save it."""

import gzip
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlio
from tests.support import assert_read, assert_samples, load, run

RANDOM = np.random.default_rng(0)
TWO_ROWS = np.array([[1, 2.5], [3, 4]])


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".zip", ".xz"])
@pytest.mark.parametrize("header", [False, True, list("abcde")])
def test_from_pandas(suffix, header):
    data = RANDOM.normal(size=(23, 5)) * 10.0 ** RANDOM.integers(-9, 9, (23, 5))
    data[4, 2] = np.nan
    for number, part in enumerate((data[:9], data[9:])):
        pandas.DataFrame(part).to_csv(f"{number}.csv{suffix}", header=header, index=False)
    assert_read(".", data)


@settings(max_examples=150)
@given(
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "Größen, 2020\n\n", "A title\nby; someone\n"]),
    st.sampled_from([0, 1, 2]),
    st.sampled_from([3, 40, 3000]),
    st.booleans(),
)
def test_any_spelling_of_one_table(marks, encoding, newline, title, quoting, rows, final_newline):
    draw = np.random.default_rng(rows)
    frame = pandas.DataFrame({"größe": draw.normal(size=rows), "n": np.arange(rows), "y": draw.random(rows)})
    frame.loc[1, "y"] = np.nan
    expected = frame.to_numpy()
    frame.insert(1, "note; text", ['a, "b"\n€', "plain", "x;y\tz"] * (rows // 3) + ["w"] * (rows % 3))
    text = frame.to_csv(sep=marks[0], decimal=marks[1], index=False, lineterminator=newline, quoting=quoting)
    text = title.replace("\n", newline) + (text if final_newline else text.rstrip("\r\n"))
    Path("a.csv").write_bytes(text.encode(encoding))
    assert_samples(load("a.csv", reader={"batch_size": 500}), expected)


@pytest.mark.parametrize(
    "text",
    [
        b"1,2.5\n3,4",
        b"\xef\xbb\xbf1,2.5\r\n\r\n3,4\r\n\r\n",
        b"1,2.5\r3,4\r",
        b"1 2.5\n3 4\n",
        b"1;2,5\n3;4\n",
        b" 1, 2.5\n 3, 4\n",
        b"sep=;\nx;y\n1;2,5\n3;4\n",
        b"Title,\n,\nx,y\nkg,m\n1,2.5\n,\n  \n3,4\n,\n",
        b"# made by hand\n1,2.5\n3,4\n",
        b'"a, b","c\nd"\n"1","2.5"\n3,4\n',
        b'x,name,y\n1,"one, ""1""\nuno",2.5\n3,5" disk,4\n',
        b"x,sparse,y\n1,,2.5\n3,bob,4\n",
        b"x,mixed,y\n1,7,2.5\n3,bob,4\n",
        b"x,mixed,y\n1,bob,2.5\n3,7,4\n",
        b"x,y,\n1,2.5,\n3,4,\n",
        b"Datum;a;b\n01.02.2024;1;2,5\n02.02.2024;3;4,0\n",
        b"x;1;2,5\ny;3;4,0\n",
        b"1\t7,8,9,6\t2.5\n3\t4,5,6,7\t4\n",
        b'1,"a;5;b",2.5\n3,"c;6;d",4\n',
        b"1,2.5,a;5\n3,4,b;6\n",
        b"0,1,label\n1,2.5,cat\n3,4,cat\n",
        b"name,2019,2020\nx,1,2.5\ny,3,4\n",
        b"Report,2024\na,b\n1,2.5\n3,4\n",
        b"a,b\r\n1,2.5\r\n3,4\r\n\x1a",
        b"1,a;b,2.5\n3,c;d,4\n",
        b"2020-01-01,1,2.5\n2020-01-02,3,4\n",
    ],
)
def test_as_it_is_commonly_saved(text):
    Path("a.csv").write_bytes(text)
    assert_read("a.csv", TWO_ROWS)


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("shift_jis", "名前"), ("gbk", "价格"), ("cp1251", "цена"), ("cp1250", "Łódź"), ("mac_roman", "ç")],
)
def test_the_numbers_are_right_in_any_encoding_that_extends_ascii(encoding, word):
    Path("a.csv").write_text(f"x,{word},y\n1,{word},2.5\n3,{word},4\n", encoding)
    assert_samples(load("a.csv"), TWO_ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("padding", range(4))
def test_a_character_may_straddle_the_end_of_the_bytes_that_decide_the_encoding(encoding, padding):
    Path("a.csv").write_text(f"{'x' * padding}n,°C µm\n" + "1.250000,😀😀😀😀\n" * 2000, encoding)
    assert "CSV columns of text are left out: °C µm." in run("a.csv", reader={"batch_size": 2000})["warnings"]


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-le", "utf-32-be"])
def test_utf_32_is_refused_even_where_damage_is_skipped(encoding):
    Path("a.csv").write_text("1,2\n3,4\n", encoding)
    with pytest.raises(dlio.DlioError, match=r"a\.csv is in UTF-32"):
        load("a.csv", reader={"on_error": "skip"})


@pytest.mark.parametrize(
    "data", [b"1,2\n3,4\n5\0" + b"6\n7,8\n", b"1,2\n" + bytes(8), bytes(4096) + b"1,2\n", bytes(64)]
)
def test_nul_characters_at_the_start_are_damage(data):
    Path("a.csv").write_bytes(data)
    Path("b.csv").write_text("1,2.5\n3,4\n")
    with pytest.raises(dlio.DlioError, match=rf"a\.csv .* offset {data.find(0)}: it has NUL characters"):
        load(".")
    assert_samples(load(".", reader={"on_error": "skip"}), TWO_ROWS)
    assert run(".", reader={"on_error": "skip"})["train"]["samples_skipped"] == 1


def test_ascii_needs_no_library_for_encodings():
    Path("a.csv").write_text("x,y\n1,2\n")
    code = "import sys, dlio; dlio.run(dlio.load_workload(None, {'dataset.data_folder': 'a.csv'})); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "dlio.formats.csv" in modules
    assert "charset_normalizer" not in modules


def test_files_of_several_dialects_and_a_column_that_is_text_in_one():
    Path("1.csv").write_text("x;id;y\n1;7;2,5\n3;8;4\n", "utf-16")
    Path("2.csv").write_text("x,id,y\n1,a7,2.5\n3,b8,4\n")
    assert_read(".", [*TWO_ROWS, *TWO_ROWS])


def test_one_column_of_decimal_commas_beside_text():
    frame = pandas.DataFrame({"Name": [f"x{i}" for i in range(300)], "Preis": np.arange(300) + 0.25})
    frame.to_csv("a.csv", sep=";", decimal=",", index=False)
    assert_read("a.csv", frame[["Preis"]].to_numpy())


@pytest.mark.parametrize("other", ["b,a\n2,1\n", "1,2,3\n"])
def test_files_with_other_columns_get_a_warning(other):
    Path("1.csv").write_text("a,b\n1,2\n")
    Path("2.csv").write_text(other)
    assert any("not alike" in warning for warning in run("*.csv")["warnings"])


def test_text_columns_are_named_in_a_warning():
    Path("a.csv").write_text("x;größe\n1;a\n2;b\n", "cp1252")
    assert "CSV columns of text are left out: größe." in run("a.csv")["warnings"]
    Path("b.csv").write_text("".join(f"{row}{',word' * 100}\n" for row in range(3)))
    assert any(warning.endswith("column 9 and 92 more.") for warning in run("b.csv")["warnings"])


def test_text_far_down_makes_a_column_text_but_one_word_is_damage():
    rows = "id,x\n" + "7,1.5\n" * 300_000
    Path("a.csv").write_text(f"{rows}C7,1.5\n")
    with pytest.raises(dlio.DlioError, match=f"offset {len(rows)}: 'C7' is in a column of numbers"):
        run("a.csv", reader={"batch_size": 10_000})
    Path("a.csv").write_text(rows + "C7,1.5\n" * 2)
    assert run("a.csv", reader={"batch_size": 10_000})["train"]["sample_bytes"] == 8 * 300_002


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_with_no_numeric_column_a_sample_is_the_rows_bytes(encoding):
    rows = ["name,city", 'ann,"a\nb"', "bob,zürich"]
    Path("a.csv").write_bytes("\r\n\r\n".join(rows).encode(encoding))
    expected = [np.frombuffer(row.encode(), np.uint8) for row in rows]
    assert_read("a.csv", expected)
    assert_read("a.csv", expected[1:], csv_header=True)
    assert any("dataset.csv_header=true" in warning for warning in run("a.csv")["warnings"])


def test_an_ambiguous_header_gets_a_warning_and_a_key(caplog):
    Path("a.csv").write_text("0,1,2\n7,7,7\n")
    with caplog.at_level(logging.WARNING, "dlio"):
        assert_read("a.csv", np.full((1, 3), 7.0))
    assert "dataset.csv_header=false" in caplog.text
    assert_read("a.csv", np.array([[0.0, 1, 2], [7, 7, 7]]), csv_header=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1,234\t2\n5,678\t3\n", [[1.234, 2], [5.678, 3]]), ("x\n1,5\n2,25\n", [[1.5], [2.25]])],
)
def test_an_ambiguous_decimal_mark_gets_a_message_and_a_key(text, expected):
    Path("a.csv").write_text(text)
    with pytest.raises(dlio.DlioError, match=r"dataset\.csv_decimal"):
        load("a.csv")
    assert_read("a.csv", np.array(expected), csv_decimal=",")


def test_a_stated_delimiter():
    Path("a.csv").write_text("1:2.5\n3:4\n")
    assert_read("a.csv", TWO_ROWS, csv_delimiter=":")


@pytest.mark.parametrize("text", ["1,2\n3,4,5\n6,7,8\n", "1,2\n3,4\n5\n", '1,2\n3,"4\n'])
def test_rows_that_do_not_fit_are_damage(text):
    Path("a.csv").write_text(text)
    with pytest.raises(dlio.DlioError, match="truncated or corrupt"):
        load("a.csv")


def test_gzip_files_of_several_members():
    Path("a.csv.gz").write_bytes(gzip.compress(b"1,2\n3,") + gzip.compress(b"") + gzip.compress(b"4\n") + bytes(9))
    assert_read("a.csv.gz", np.array([[1.0, 2], [3, 4]]))


@pytest.mark.parametrize(
    ("encoding", "delimiter", "newline"), [("utf-8", ",", "\n"), ("utf-16", "\t", "\r\n"), ("cp1252", ";", "\r\n")]
)
def test_keys_name_columns(encoding, delimiter, newline):
    rng = np.random.default_rng(0)
    texts = ["é" + "".join(rng.choice(list('ab "",;\t\né'), length)) for length in rng.integers(0, 30, 60)]
    table = pandas.DataFrame({"id": range(60), "review": texts, "label": rng.integers(0, 3, 60), "note": "x"})
    for number, part in enumerate((table[:25], table[25:])):
        part.to_csv(f"{number}.csv", index=False, sep=delimiter, encoding=encoding, lineterminator=newline)
    keys = {"dataset": {"data_folder": ".", "key": ["review", "label", "note"], "csv_delimiter": delimiter}}
    found = {}
    with dlio.Loader(dlio.load_workload(None, keys | {"reader.batch_size": 7})) as loader:
        for batch in loader:
            fields = zip(batch.ids, batch, batch.field("label").array(), batch.field("note"), strict=True)
            found |= {row: (bytes(text).decode(), label, bytes(note)) for row, text, label, note in fields}
    assert found == {row: (text, table.label[row], b"x") for row, text in enumerate(texts)}


def test_a_key_shows_that_the_first_row_of_text_is_a_header():
    Path("a.csv").write_text("question, answer \nwhy,because\nwho,\n")
    assert [bytes(sample) for sample in load("a.csv", dataset={"key": "answer"}).values()] == [b"because", b""]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a,b\n1,2\n"], "no column named y. Its columns are a, b"),
        (["y,y\n1,2\n"], "several columns named y"),
        (["1.5,2\n3,4\n"], "no header"),
        (["y,b\n1,2\n", "b,y\n1,2\n"], "different headers"),
        (["a,y\n1,u\n2,v\n3,w\n4\n"], "offset 16.* no field 2"),
    ],
)
def test_a_key_that_names_no_one_column_is_refused(texts, message):
    for number, text in enumerate(texts):
        Path(f"{number}.csv").write_text(text)
    with pytest.raises(dlio.DlioError, match=message):
        load(".", dataset={"key": "y"})
