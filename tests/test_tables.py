import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recording import cli

from easy_debug.easy_compare import load_file
from easy_debug.store.formats.text_tables import read_table
from easy_debug.tensors.tables import Cell

NAMES = ["step", "tokens", "loss"]


def log(length=100, wrong=None, factor=1.01):
    losses = np.geomspace(1e4, 1e-3, length).tolist()
    return [[n, n * 2**32, loss * (factor if n == wrong else 1)] for n, loss in enumerate(losses)]


def lines(rows, separator=",", end="\n", cell=str):
    return "".join(separator.join(map(cell, row)) + end for row in rows)


def dicts(rows):
    return [dict(zip(NAMES, row)) for row in rows]


FORMS = {
    "plain.csv": lambda rows: lines([NAMES, *rows]),
    "no_header.csv": lines,
    "tabs.tsv": lambda rows: lines([NAMES, *rows], "\t"),
    "bars.txt": lambda rows: lines([NAMES, *rows], " | "),
    "spaces.txt": lambda rows: lines(rows, "", cell=lambda cell: f"{cell:>25}"),
    "savetxt.txt": lambda rows: "# " + lines([NAMES, *rows], " "),
    "excel.csv": lambda rows: "\ufeff" + lines([NAMES, *rows], end="\r\n", cell='"{}"'.format) + ",,\r\n",
    "german.csv": lambda rows: "sep=;\n" + lines([NAMES, *rows], ";").replace(".", ","),
    "blank_lines.csv": lambda rows: lines([NAMES, *rows], end=",\n\n"),
    "title.csv": lambda rows: "Run of Monday\n\n" + lines([NAMES, *rows]),
    "rows.jsonl": lambda rows: "\n".join(map(json.dumps, dicts(rows))),
    "rows.json": lambda rows: json.dumps(dicts(rows)),
    "array.jsonl": lambda rows: json.dumps(dicts(rows)),
    "lists.json": json.dumps,
}


def written(name, text):
    Path(name).write_bytes(text.encode())
    return name


def compared(a, b, *flags, suffix=".csv"):
    return cli("compare", written(f"a{suffix}", a), written(f"b{suffix}", b), *flags)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("length", [5, 100])
def test_one_small_wrong_cell_is_found_in_every_form_and_rounding_is_not(name, length):
    last = length - 1
    clean, same_form = (written(f"clean_{form}", FORMS[form](log(length))) for form in ("plain.csv", name))
    for baseline in (clean, same_form):
        assert cli("compare", written(name, FORMS[name](log(length, last, 1 + 1e-8))), baseline).status == 0
    written(name, FORMS[name](log(length, last)))
    assert cli("compare", name, same_form).status == 1
    report = cli("compare", name, clean, "--json").json
    assert [finding["leaf"] for finding in report["findings"]] == ["loss"]
    assert report["first"]["message"].startswith(f"loss differs in row {last}")
    assert f"line {length + 1} of the baseline" in report["first"]["message"]
    assert report["first"]["rel_error"] == pytest.approx(0.01) and "scaled" not in report["first"]["message"]


def test_an_array_held_against_a_table_is_judged_by_column_in_its_own_dtype():
    written("table.txt", lines(log(), " "))
    np.save("right.npy", np.array(log(), np.float32))
    np.save("wrong.npy", np.array(log(wrong=99), np.float32))
    np.savez("named.npz", **dict(zip(NAMES, np.array(log(wrong=99)).T)))
    assert cli("compare", "right.npy", "table.txt").status == 0
    assert "column 2 differs in row 99" in cli("compare", "wrong.npy", "table.txt").out
    assert "loss differs in row 99" in cli("compare", "named.npz", "table.txt").out


def test_long_rows_inside_json_are_a_table_too():
    a, b, c = (json.dumps({"data": log(wrong=99, factor=factor)}) for factor in (1, 1 + 1e-8, 2))
    assert compared(b, a, suffix=".json").status == 0
    assert "data.column 2 differs in row 99" in compared(c, a, suffix=".json").out


def test_cells_near_zero_may_carry_their_columns_rounding():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(2000, 2))
    np.savetxt("a.txt", values.astype(np.float32))
    np.savetxt("b.txt", (values + 3e-7 * generator.normal(size=values.shape)).astype(np.float32))
    assert cli("compare", "a.txt", "b.txt").status == 0


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        ("n,x\na,1.5\nb,2.5\n", "n,x\na,1.5\nc,2.5\n", "n differs in row 1"),
        ("n,x\na,1.5\nb,\n", "n,x\na,1.5\nb,0\n", "'(empty)' against 0"),
        ("n,x\na,\nb,1.5\nc,NA\nd,2.5\n", "n,x\na,\nb,1.5\nc,NA\nd,2.6\n", "x differs in row 3"),
        ("n,x\na,nan\nb,1.5\n", "n,x\na,\nb,1.5\n", "x differs in row 0"),
        ("n,x\na,0.5\nb,4194304001\n", "n,x\na,0.5\nb,4194304000\n", "x differs in row 1"),
        ("n,x\na,1e4\nb,1e-4\n", "n,x\na,1e4\nb,0.0\n", "x differs in row 1"),
        ("x,y\n1,2\n3,4,5\n", "x,y\n1,2\n3,4,6\n", "column 2 differs in row 1"),
        ("x,x\n1,2\n", "x,x\n1,3\n", "x#1 differs"),
        ("x,y\n1,2\n3,4\n", "x,y\n1,2\n", "2 rows against 1 row"),
        ("x,y\n1,2\n", "x,z\n1,2\n", "only in the source: y"),
        ("# lr 1\nx,y\n1,2\n", "# lr 2\nx,y\n1,2\n", "(title) differs"),
        ("x\n0,5\n0,25\n", "x\n0.5\n0.26\n", "0.25 against 0.26"),
        ('x,y\n"1,234",1\n', "x,y\n1.234,1\n", "'1,234' against 1.234"),
        ("x;y\n1.234,5;1\n", "x,y\n1234.25,1\n", "1234.5 against 1234.2"),
    ],
)
def test_a_difference_of_any_cell_is_named(a, b, said):
    ran = compared(a, b)
    assert ran.status == 1 and said in ran.out
    assert compared(a, a).out.startswith("IDENTICAL")


def test_columns_pair_by_name_and_can_be_picked():
    assert compared("x,y\n1,\u22122\n", "x,y\n1,-2\n").status == 0
    assert compared("x,y\n1,2.0\n", "y,x\n2,1\n").status == 0
    assert compared("x,time\n1,2.5\n", "x,time\n1,3.5\n", "--exclude", "time").status == 0


def test_a_header_without_rows_is_no_evidence():
    result = compared("step,loss\n", "step,loss\n")
    assert result.status == 2 and "a header and no rows" in result.out
    assert "0 rows against 1 row" in compared("step,loss\n", "step,loss\n1,0.5\n").out


def test_null_is_an_empty_cell_of_a_csv_but_no_absent_key_of_json():
    nulls = written("nulls.jsonl", '{"x": 1, "y": null}\n{"x": 2, "y": 3}')
    assert cli("compare", nulls, written("a.csv", "x,y\n1,\n2,3\n")).status == 0
    assert cli("compare", nulls, written("a.jsonl", '{"x": 1}\n{"x": 2, "y": 3}')).status == 1


def test_prose_is_still_text_and_load_file_still_gives_the_text():
    assert compared("it took 3 days\nto fail\n", "it  took 3 days\nto fail\n", suffix=".txt").status == 1
    assert load_file(written("a.csv", "x,y\n1,2\n")) == "x,y\n1,2\n"


def test_tables_in_two_folders_compare_by_column():
    for folder, wrong in (("a", None), ("b", 3), ("c", None)):
        Path(folder).mkdir()
        written(f"{folder}/log.csv", lines([NAMES, *log(wrong=wrong)]))
    assert cli("compare", "a", "b", "--json").json["first"]["leaf"] == "loss"
    assert cli("compare", "a", "c").status == 0


CELLS = st.integers() | st.floats(allow_nan=False) | st.sampled_from(["a b", 'say "x"', "a,b;c", "x\ny", ""])


@given(st.lists(st.tuples(st.integers(), CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_what_csv_writes_reads_back(rows, separator):
    with open("x.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([NAMES, *rows])
    table = read_table(load_file("x.csv"), is_declared=True)
    expected = [[Cell.EMPTY if cell == "" else cell for cell in column] for column in zip(*rows)]
    assert table.columns == dict(zip(NAMES, expected))


@given(
    st.lists(st.text(',;\t "#\n\r.-1ex', max_size=20), min_size=2, max_size=2), st.sampled_from([".csv", ".txt"])
)
def test_no_text_gives_a_traceback(texts, suffix):
    assert compared(texts[0], texts[0], suffix=suffix).status in (0, 2)
    assert compared(*texts, suffix=suffix).status in (0, 1, 2)
    assert cli("view", f"a{suffix}").status in (0, 2)
