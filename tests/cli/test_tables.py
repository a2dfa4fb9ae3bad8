"""CSV files as inputs."""

from pathlib import Path

import numpy as np
import pytest

from foxfire.dtypes import ValueSpec, ValueType
from foxfire.errors import FoxfireError
from foxfire_server.cli.values import read_inputs

COLUMNS = [
    ValueSpec("price_eur", ValueType(code=1, shape=("N", 1))),
    ValueSpec("count", ValueType(code=7, shape=("N",))),
    ValueSpec("city", ValueType(code=8, shape=("N", 1))),
]
MATRIX = [ValueSpec("X", ValueType(code=1, shape=("N", 2)))]
HEADER = "price_eur,count,city\n"

NAMED = {
    "plain": HEADER + "1234.5,2,Köln\n,3,NA\n",
    "other order and more columns": "id,city,count,price_eur,label\n7,Köln,2,1234.5,a\n8,NA,3,NaN,b",
    "spreadsheet": "\ufeffSales;;\r\n;;\r\nPrice (EUR);Count;CITY\r\n1.234,5;2;Köln\r\n;;\r\n#N/A;3;NA\r\n",
    "typed": 'price_eur, count, city\n"1,234.50", 2.0, Köln \n\nn/a, +3, "NA"\n',
    "joined": "price_eur\tcount\tcity\n1.2345E3\t2\tKöln\nprice_eur\tcount\tcity\n\t3\tNA\n",
}
IN_ORDER = {
    "header": "a,b\n1.5,2\n3,-4\n",
    "no header": "1.5,2\n3,-4\n",
    "a column of words": "a,remark,b\n1.5,fine,2\n3,,-4\n",
    "index": ",a,b\n0,1.5,2\n1,3,-4\n",
    "index and numbered columns": ",0,1\n0,1.5,2\n1,3,-4\n",
    "title and decimal commas": "Flowers\na;b;\n1,5;2;\n3;-4;\n",
}
FAULTS = {
    "empty": (COLUMNS, "\n", "it is empty"),
    "no rows": (COLUMNS, HEADER, "no rows"),
    "no header": (COLUMNS, "1,2,a\n", "expected a header"),
    "missing column": (COLUMNS, "price_eur,town,count\n1,a,2\n", "no column for 'city'.*'town'"),
    "column twice": (COLUMNS, "count," + HEADER + "1,2,3,a\n", "columns 1 and 3"),
    "bare decimal comma": (COLUMNS, HEADER + "1,5,2,a\n", "line 2 has 4 fields"),
    "short row": (COLUMNS, HEADER + "1,2\n", "line 2 has 2 fields"),
    "text": (COLUMNS, HEADER + "\n12 €,2,a\n", "line 3, column 'price_eur': '12 €' is not a number"),
    "fraction": (COLUMNS, HEADER + "1,2.5,a\n", "'2.5' is not a whole number"),
    "missing integer": (COLUMNS, HEADER + "1,,a\n", "column 'count'.*is empty"),
    "overflow": (COLUMNS, HEADER + "1e60,2,a\n", "too large for float32"),
    "open quote": (COLUMNS, HEADER + '1,2,"a\n3,4,b\n', "line 2.*quotes"),
    "totals": (COLUMNS, "city,count,price_eur\na,1,2\nTotal,1,2\n", "line 3 looks like a summary"),
    "thousands or decimals": (MATRIX, "a;b\n1.234;2\n", "decimals or thousands"),
    "both marks": (MATRIX, "a;b\n1.5;2,5\n", "decimal mark"),
    "label too": (MATRIX, "a,b,label\n1,2,0\n", "3 columns .*'label'.* takes 2"),
    "names or values": (MATRIX, "0,1\n2,3\n", "values or numbered columns"),
    "fault in the first row": (MATRIX, "1,x\n2,3\n", "line 1, column 2"),
}


def read(tmp_path, text, specs):
    (tmp_path / "rows.csv").write_bytes(text.encode())
    return read_inputs([str(tmp_path / "rows.csv")], specs)


@pytest.mark.parametrize("text", NAMED.values(), ids=NAMED)
def test_columns_go_by_name(tmp_path, text):
    got = read(tmp_path, text, COLUMNS)
    np.testing.assert_array_equal(got["price_eur"], np.float32([[1234.5], [np.nan]]), strict=True)
    np.testing.assert_array_equal(got["count"], np.int64([2, 3]), strict=True)
    assert got["city"].tolist() == [["Köln"], ["NA"]]


@pytest.mark.parametrize("text", IN_ORDER.values(), ids=IN_ORDER)
def test_one_input_takes_the_columns_in_order(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text, MATRIX)["X"], np.float32([[1.5, 2], [3, -4]]), strict=True)


def test_a_wide_input_takes_the_columns_that_are_left(tmp_path):
    got = read(tmp_path, "a,count,b\n1,2,3\n", [*MATRIX, COLUMNS[1]])
    assert {name: value.tolist() for name, value in got.items()} == {"X": [[1, 3]], "count": [2]}


def test_a_first_row_of_missing_values_is_no_header(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, "NA,NA\n1,2\n", MATRIX)["X"], [[np.nan, np.nan], [1, 2]])


@pytest.mark.parametrize(("specs", "text", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named(tmp_path, specs, text, cause):
    with pytest.raises(FoxfireError, match=cause):
        read(tmp_path, text, specs)


def test_the_commands_take_a_table(foxfire, model):
    name = model(
        "g (float[N,1] a, float[N,1] b) => (float[N,1] y) <float[2,1] w = {1, -1}>"
        "{ x = Concat<axis = 1>(a, b) y = MatMul(x, w) }"
    )
    Path("rows.csv").write_text("b,a\n1,5\n2,9\n")
    assert foxfire("run", name, "rows.csv", "--json").json[0]["outputs"]["y"]["data"] == [4, 7]
    assert foxfire("bench", name, "rows.csv", "--runs", 2, "--json").json[0]["runs"] == 2
    foxfire("quantize", name, "--data", "rows.csv", "--mode", "static", "--output", "small.onnx")
    np.testing.assert_allclose(
        foxfire("run", "small.onnx", "rows.csv", "--json").json[0]["outputs"]["y"]["data"], [4, 7], atol=0.1
    )


def test_a_model_with_string_constants_is_quantized(foxfire, model):
    name = model(
        'g (float[N,2] x) => (string[N] y) <float[2,2] w = {1, 0, 0, 1}, string[2] names = {"left", "right"}>'
        "{ scores = MatMul(x, w) best = ArgMax<axis = 1, keepdims = 0>(scores) y = Gather(names, best) }"
    )
    Path("rows.csv").write_text("a,b\n1,5\n9,2\n")
    foxfire("quantize", name, "--data", "rows.csv", "--mode", "static", "--output", "small.onnx")
    assert foxfire("run", "small.onnx", "rows.csv", "--json").json[0]["outputs"]["y"]["data"] == ["right", "left"]
