"""The user's own table, however it was saved."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fedlpl import InputError, Study
from fedlpl.data import catalog
from fedlpl.data.own_data import read_plain
from fedlpl.data.readers import base, delimited

ROWS = 40
CLEAN = pd.DataFrame(
    {
        "id": np.arange(ROWS) + 100,
        "city": np.resize(["Köln", "new york", None, "Paris", "Paris"], ROWS),
        "age": np.arange(ROWS) * 7 % 60 + 18,
        "income": np.resize([1234.5, -20.25, np.nan, 56789.0], ROWS),
        "joined": pd.date_range("2020-01-05", periods=ROWS, freq="9D"),
        "default": np.resize(["no", "no", "yes"], ROWS),
    }
)


def csv(table=CLEAN, **options):
    return table.to_csv(index=False, **options)


def respelled(name, spell):
    return csv(CLEAN.assign(**{name: CLEAN[name].map(spell, na_action="ignore")}))


def stored(method):
    buffer = io.BytesIO()
    getattr(CLEAN, method)(buffer, index=False)
    return buffer.getvalue()


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


@pytest.fixture
def load(tmp_path):
    def read(content, task="default", **settings):
        path = tmp_path / "people.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return catalog.for_study(Study(data=path, task=task, examples=True, **settings))

    return read


def column(load, *cells, **settings):
    content = "x;default\n" + "".join(f"{cell};no\n" for cell in cells)
    return load(content, **settings).table["x"].tolist()


def numbers_of(dataset):
    columns = [c.cat.codes if c.dtype == "category" else c for _, c in dataset.table.items()]
    return np.column_stack(columns)


HEADER, BODY = csv().split("\n", 1)
CELLS = [list(CLEAN), *CLEAN.astype(object).where(CLEAN.notna(), None).to_numpy().tolist()]
VARIANTS = {
    "tabs": csv(sep="\t"),
    "bars": csv(sep="|"),
    "decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "byte-order mark": csv().encode("utf-8-sig"),
    "utf-16": csv(sep="\t").encode("utf-16"),
    "windows": csv(lineterminator="\r\n").encode("cp1252"),
    "old mac": csv(lineterminator="\r"),
    "title": "Customers, 2024\nExported:,today,,,,\n\n" + csv(),
    "blank rows": csv().replace("\n", "\n,,,,,\n\n"),
    "blank columns": "".join(f",{line},,\n" for line in csv().splitlines()),
    "header again": csv().replace("\n120,", f"\n{HEADER}\n120,"),
    "padding": csv().replace(",", " , "),
    "footer": csv() + "\nTotal,,1800,,,\nSource: our own books\n",
    "units": f"{HEADER}\n,,years,EUR,,\n{BODY}",
    "final periods": csv().replace("yes", "yes.", 3),
    "ruled": f"{HEADER}\n--,----,---,,,\n{BODY}",
    "upper case": csv().upper(),
    "mixed case": csv().replace("Paris", "PARIS", 9).replace("yes", "YES", 9),
    **{f"missing as {word}": csv(na_rep=word) for word in ("NA", "#N/A", "null", "?", "-", "None")},
    "money": respelled("income", lambda x: f"${x:,.2f}" if x > 0 else f"(${-x})"),
    "currency codes": respelled("income", lambda x: f"{x:,.2f} USD"),
    "french": respelled("income", lambda x: f"{x:,.2f} €".replace(",", "\xa0").replace(".", ",")),
    **{
        f"dates as {form}": csv(date_format=form)
        for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%d-%b-%y", "%Y/%m/%d %H:%M")
    },
    "weekdays": csv(date_format="%A, %B %d, %Y"),
    "weekdays, day first": csv(date_format="%a, %d %b %y"),
    "parquet": stored("to_parquet"),
    "xlsx": stored("to_excel"),
    "second sheet": workbook(notes=[["a", "b"], [1, 2]], people=[["Title"], [], *CELLS]),
}


def test_the_clean_file(load):
    dataset = load(csv())
    assert [(r.name, r.kind) for r in dataset.readings] == [
        *(("id", "identifier"), ("city", "category"), ("age", "number"), ("income", "number")),
        *(("joined", "date"), ("default", "category")),
    ]
    first = dataset.table.iloc[0].tolist()
    assert first == ["Köln", 18, 1234.5, round(2020 + 4 / 366, 4), "no"]
    assert dataset.table.isna().sum().tolist() == [8, 0, 10, 0, 0]
    assert (len(dataset), len(dataset.notices)) == (ROWS, 1)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_of_saving_gives_the_clean_table(load, name):
    found, clean = load(VARIANTS[name]), load(csv())
    np.testing.assert_array_equal(numbers_of(found), numbers_of(clean))
    assert found.column("city", "")[0].casefold() == "köln"


def test_a_data_frame_and_a_file_without_a_header_give_it_too(load):
    clean = numbers_of(load(csv()))
    np.testing.assert_array_equal(numbers_of(catalog.for_study(Study(data=CLEAN))), clean)
    joined = pd.concat([CLEAN[:9], CLEAN[9:]])
    np.testing.assert_array_equal(numbers_of(catalog.for_study(Study(data=joined))), clean)
    np.testing.assert_array_equal(numbers_of(load(BODY, task="Column6")), clean)
    for headless in (BODY, "5,default\n6,paid\n7,default\n", "a,x\nb,y\na,y\nb,x\n"):
        with pytest.raises(InputError, match=r"no header.*column1 to"):
            load(headless)


def test_a_header_is_found_without_the_tasks_name_or_where_the_user_says(load):
    for title in (VARIANTS["title"], "By A, B, C, D, E, F, G and H\n" + csv()):
        assert list(load(title, task=None).table) == list(CLEAN)[1:]
    assert list(load("a,b\n2019,2020\n5,6\n", task="2020", read="header=2").table) == [
        "2019",
        "2020",
    ]
    assert len(load("a,b\nc,d\n", task="column2", read="header=none")) == 2


@pytest.mark.parametrize(
    ("cells", "flag", "values"),
    [
        (["1,234", "5"], "decimal=comma", [1.234, 5]),
        (["1,234", "5"], "decimal=point", [1234, 5]),
        (["1.234", "5"], "decimal=comma", [1234, 5]),
        (["01/07/2020"], "dates=day-first", [2020.5]),
        (["01/07/2020"], "dates=month-first", [2020.02]),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(load, cells, flag, values):
    with pytest.raises(InputError, match=f"line 2: x is '{cells[0]}'.*--read {flag}"):
        column(load, *cells)
    assert column(load, *cells, read=flag) == pytest.approx(values, abs=0.005)


def test_other_cells_settle_what_one_leaves_open(load):
    assert column(load, "1.234", "5,5") == [1234, 5.5]
    assert load("x;y;default\n1.234;0,5;no\n").table["x"].tolist() == [1234]
    assert load("x,default\n1.234,no\n").table["x"].tolist() == [1.234]
    for mark in ".,":
        with pytest.raises(InputError, match="--read decimal="):
            load(f'x,default\n"1{mark}234",no\n987,no\n')


def test_a_stray_word_among_numbers_is_never_guessed_at(load):
    cells = [*range(0, 140, 7), "refused"]
    with pytest.raises(InputError, match=r"line 22: x is 'refused'.*--kinds x=number"):
        column(load, *cells)
    for settings in ({"kinds": "x=number"}, {"read": "missing=Refused"}):
        np.testing.assert_array_equal(column(load, *cells, **settings), [*cells[:-1], np.nan])
    assert column(load, 1, 2, "3+") == ["1", "2", "3+"]
    assert column(load, "+", "-") == ["+", "-"]
    assert column(load, "01234", "80331") == ["01234", "80331"]
    assert column(load, "None", "mild", read="not-missing=none") == ["None", "mild"]


def test_a_code_for_missing_is_found_however_the_number_is_written(load):
    cells = column(load, "-999.0", "-999.000", "1.5", "99", read="missing=-999/99.0")
    np.testing.assert_array_equal(cells, [np.nan, np.nan, 1.5, np.nan])
    cells = column(load, "1.000", "1", "2,5", read="missing=1.000")
    np.testing.assert_array_equal(cells, [np.nan, 1, 2.5])


def test_missing_may_be_given_twice(load):
    assert pd.isna(column(load, "a", "b", "c", read="missing=a,missing=b")).tolist() == [1, 1, 0]


def test_n_slash_a_is_one_spelling_of_missing(load):
    assert column(load, "N", "A", read="missing=N/A") == ["N", "A"]
    assert pd.isna(column(load, "N", "A", "x", read="missing=n/a/x")).tolist() == [0, 0, 1]
    assert pd.isna(column(load, "None", "", read="not-missing=None/")).tolist() == [0, 1]


def test_a_zero_in_front_makes_codes_in_whichever_row_it_is(load):
    assert column(load, *[*range(80_000, 81_000, 4)] * 3, "01234")[-1] == "01234"


def test_a_raised_digit_is_not_one_of_the_number(load):
    with pytest.raises(InputError, match="line 22: x is"):
        column(load, *range(0, 140, 7), "12\N{SUPERSCRIPT ONE}")


def test_identifiers_and_free_text_are_dropped_but_measures_are_not(load):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "email": [f"p{i}@example.org" for i in range(200)],
            "note": [f"called us about order {i % 90} again" for i in range(200)],
            "photo": [f"{i}.JPG" for i in range(200)],
            "row": range(200),
            "account": rng.integers(10**9, 10**10, 200),
            "visitId": rng.integers(30, size=200),
            "salary": np.sort(rng.choice(90_000, 200, replace=False)),
            "paid": rng.integers(40, size=200),
            "default": np.resize(["no", "yes"], 200),
        }
    )
    dataset = load(csv(table))
    assert list(dataset.table) == ["salary", "paid", "default"]
    assert "email (identifier), note (free text)" in dataset.notices[0]
    with pytest.raises(InputError, match=r"--group visitId.*--kinds visitId=category"):
        dataset.column("visitId", "--sensitive")
    assert "--images FOLDER" in dataset.was_dropped("photo").detail
    assert load(csv(table), kinds="row=number").table["row"].sum() == 19_900


def test_a_repeated_name_is_not_guessed_at(load):
    dataset = load("age,Age,default\n1,2,no\n")
    assert dataset.table.iloc[0].to_dict() == {"age_1": 1, "Age_2": 2, "default": "no"}
    with pytest.raises(InputError, match="age_1, age_2"):
        dataset.column("age", "--sensitive")


def test_sheets_and_formulas(load):
    two = workbook(a=[["x", "default"], ["=1+1", "no"]], b=[["x", "default"], [1.234, "no"]])
    with pytest.raises(InputError, match="sheets a, b; choose one with --read sheet="):
        load(two)
    assert [load(two, read=f"sheet={name}").table["x"][0] for name in "ab"] == ["=1+1", 1.234]


def test_plain_reading_keeps_identifiers_exact(tmp_path):
    (tmp_path / "t.csv").write_text("client,n\n" + "".join(f"{2**63 + i},{i}\n" for i in range(30)))
    table = read_plain(tmp_path / "t.csv", categories=["client"])
    assert table.iloc[29].tolist() == [str(2**63 + 29), 29]


def test_plain_reading_names_no_flag_that_its_command_lacks(tmp_path):
    (tmp_path / "t.csv").write_text("n,m\n" + "".join(f"{n},1\n" for n in [*range(30), "refused"]))
    with pytest.raises(
        InputError, match=r"or take such cells as missing with --read missing=TEXT$"
    ):
        read_plain(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("content", "settings", "words"),
    [
        ("", {}, "is empty"),
        (HEADER, {}, "a header but no rows"),
        (csv().replace("Paris", "Paris,France", 1), {}, "line 5: 7 cells"),
        (csv().replace("Paris", '"Paris', 1), {}, "line 5: a quote opens"),
        (csv().replace("yes", '"yes', 1), {}, "line 4: a quote opens"),
        (stored("to_parquet")[:-20], {}, "damaged, or is no Parquet"),
        (stored("to_excel")[:-200], {}, "damaged, or is no xlsx"),
        (b"\x89\x07\0\0", {}, "is not text"),
        (csv(), {"read": "decimals=comma"}, "did you mean 'decimal'"),
        (csv(), {"read": "encoding=ascii"}, "is not ascii text"),
        (csv(), {"kinds": "age=text"}, "no kind is called 'text'"),
        (csv(), {"kinds": "city=number"}, "no cell of it is a number"),
        (csv(), {"group": "person"}, "--group: .* has no column 'person'"),
    ],
    ids=range(13),
)
def test_bad_files_get_their_cause(load, content, settings, words):
    with pytest.raises(InputError, match=words):
        load(content, **settings)


@pytest.mark.parametrize("name", ["tabs", "parquet", "xlsx"])
@pytest.mark.parametrize(("limit", "most"), [("ROWS", 30), ("COLUMNS", 5), ("CELLS", 200)])
def test_limits(load, monkeypatch, name, limit, most):
    monkeypatch.setattr(base, f"MAX_{limit}", most)
    with pytest.raises(InputError, match=f"limit of {most} {limit.lower()}"):
        load(VARIANTS[name])


def test_too_many_lines_are_refused_before_any_is_parsed(load, monkeypatch):
    monkeypatch.setattr(base, "MAX_ROWS", 100)
    monkeypatch.delattr(delimited, "gather")
    with pytest.raises(InputError, match="limit of 100 rows"):
        load(csv() * 10)
