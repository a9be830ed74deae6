import pytest

from costmodel.common.csv_tables import read_table
from costmodel.common.errors import FileError


def table_of(tmp_path, text, required=("name", ("time_s", "time_ms")), optional=()):
    path = tmp_path / "таблица 1.csv"
    path.write_bytes(text.encode())
    return read_table(path, required, optional)


@pytest.mark.parametrize(
    "text",
    [
        "name,time_ms\na,1.5\nb,20\n",
        "\ufeffname,time_ms\r\na,1.5\r\nb,20",
        " Name , Time (ms) \na, 1.5\n\n,\nb ,20\n\n",
        "name;time_ms\na;1,5\nb;20\n",
        "name\ttime_ms\na\t1.5\nb\t20\n",
        "Run of Monday, second try\n\nname,time_ms,\na,1.5,\nb,20,\n",
        'sep=;\n"name";"TIME_MS"\n"a";"1.5"\n"b";"2e1"\n',
        'name,time_ms\na,"1,5"\nb,20\n',
    ],
)
def test_saved_forms_read_alike(tmp_path, text):
    table = table_of(tmp_path, text)
    assert table.columns["name"] == ["a", "b"]
    assert table.numbers(table.first_of(["time_s", "time_ms"])) == [1.5, 20]


def test_one_column_with_decimal_commas(tmp_path):
    assert table_of(tmp_path, "time_s\n0,5\n1,250\n", ["time_s"]).numbers("time_s") == [0.5, 1.25]


def test_blank_cells_take_the_default(tmp_path):
    assert table_of(tmp_path, "name,time_s\na\nb,2\n").numbers("time_s", blank=7) == [7, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("nmae,time_s\na,1\n", "no column 'name'.*'nmae'"),
        ("name;time_s\n\na;1,234\n", "line 3.*decimals or thousands"),
        ("name;time_s\na;1.5\nb;2,5\n", "line 3.*decimals or thousands"),
        ("name,time_s\na,1,5\n", "line 2: 3 cells"),
        ("name,time_s\na,nan\n", "line 2.*not a number"),
        ("name,time_s\na,\n", "line 2.*not a number"),
        ("name,time_s,Name\na,1,b\n", "two columns"),
        ("name,time_s,prority\na,1,2\n", "Did you mean 'priority'"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(FileError, match=message):
        table_of(tmp_path, text, optional=["priority"]).numbers("time_s")


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.234,5", "2"], [1234.5, 2]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1 234", "1'000.5"], [1234, 1000.5]),
        (["1.234.567", "1.250"], [1234567, 1250]),
        (["1.250", "0.5"], [1.25, 0.5]),
    ],
)
def test_grouped_thousands_where_the_column_leaves_no_doubt(tmp_path, cells, numbers):
    text = "name;time_s\n" + "".join(f"a;{cell}\n" for cell in cells)
    assert table_of(tmp_path, text).numbers("time_s") == numbers


@pytest.mark.parametrize("header", ["name,time_s,timeout_ms", "name,time_s,timout_s", "name,time_min"])
def test_a_suggestion_never_changes_a_unit(tmp_path, header):
    with pytest.raises(FileError) as refusal:
        table_of(tmp_path, f"{header}\na,1\n", optional=["timeout_us"])
    assert "Did you mean" not in str(refusal.value)
