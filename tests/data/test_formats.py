"""Every format gives the table of the clean CSV, and any bytes give a table or an InputError."""

import bz2
import gzip
import io
import json
import lzma
import math
import struct
import warnings
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.datasets import dump_svmlight_file

import fedlpl
from fedlpl import InputError, Study
from fedlpl.data import catalog
from fedlpl.data.readers import base
from fedlpl.preparation.fingerprints import inputs_sha256
from fedlpl.preparation.prepare import prepare

WORDS = ["red", "dark blue", "it's", "a,b", "50%", "Köln", "{x}", "back\\slash"]


def random_table(seed, rows=None):
    rng = np.random.default_rng(seed)
    rows = rows or rng.integers(30, 70)
    makers = [
        lambda: rng.normal(0, 10 ** rng.integers(3), rows).round(2),
        lambda: rng.integers(-3, 9, rows).astype(float),
        lambda: rng.choice(rng.choice(WORDS, 3, replace=False), rows),
        lambda: np.datetime64("1990-01-01", "s") + rng.integers(9000, size=rows) * 86_400,
    ]
    table = pd.DataFrame(
        {f"c {n}": makers[kind]() for n, kind in enumerate(rng.permutation(6) % 4)}
    )
    table = table.mask(rng.random(table.shape) < 0.1)
    return table.assign(y=rng.choice(["no", "yes"], rows))


def quoted(text, quote="'"):
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


def as_arff(table, sparse=False, quote="'", keywords=str.lower, gap=" "):
    lines, columns = ["% made up, 100%", "", f"{keywords('@relation')} some rows"], []
    for name, cells in table.items():
        if cells.dtype.kind == "f":
            kind, zero, texts = keywords("integer"), "0.0", cells.map(repr, na_action="ignore")
        elif cells.dtype.kind == "M":
            kind, zero = f'{keywords("date")} "dd/MM/yyyy HH:mm"', None
            texts = cells.dt.strftime(f"{quote}%d/%m/%Y %H:%M{quote}")
        else:
            texts = cells.map(lambda text: quoted(text, quote), na_action="ignore")
            zero = texts.dropna().iloc[0]
            kind = "{" + ",".join(texts.dropna().unique()) + "}"
        lines.append(gap.join([keywords("@attribute"), quoted(name, quote), kind, "% a remark"]))
        columns.append([(text, text == zero) for text in texts.fillna("?")])
    lines.append(keywords("@data"))
    for row in zip(*columns, strict=True):
        given = (f"{place} {text}" for place, (text, is_zero) in enumerate(row) if not is_zero)
        lines.append("{" + ", ".join(given) + "}" if sparse else f",{gap}".join(t for t, _ in row))
    return "\n".join(lines) + "\n"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, raw in files.items():
            archive.writestr(zipfile.ZipInfo(name), raw, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def csv(table):
    return table.to_csv(index=False).encode()


def named_rows(table):
    return table.set_axis([f"r{n}.png" for n in range(len(table))])


def as_json(table, orient="records", **options):
    return table.to_json(orient=orient, date_format="iso", **options).encode()


def wrapped(table):
    return {"page": 1, "result": {"rows": json.loads(as_json(table))}}


def without_nulls(table):
    """As jq prints records: one after another, each on several lines."""
    records = json.loads(as_json(table))
    kept = [{k: v for k, v in r.items() if v is not None or n == 0} for n, r in enumerate(records)]
    return "\n".join(json.dumps(record, indent=2) for record in kept).encode()


def as_stream(table):
    sink, arrow = io.BytesIO(), pa.Table.from_pandas(table)
    with pa.ipc.new_stream(sink, arrow.schema) as writer:
        writer.write_table(arrow, max_chunksize=7)
    return sink.getvalue()


def as_stata(table, **options):
    with warnings.catch_warnings(action="ignore"):  # that "c 1" becomes c_1
        return written(lambda to: table.to_stata(to, write_index=False, **options))


def ibm_float(value):
    if np.isnan(value) or value == 0:
        return (b"." if value else b"").ljust(8, b"\0")
    exponent = math.ceil(math.frexp(value)[1] / 4)
    fraction = int(abs(value) * 2.0 ** (56 - 4 * exponent))
    return bytes([128 * int(value < 0) + 64 + exponent]) + fraction.to_bytes(7)


def as_xport(table):
    """SAS's transport format, version 5, with dates as text."""

    def card(kind, digits="0" * 30):
        return f"HEADER RECORD*******{kind:8}HEADER RECORD!!!!!!!{digits}  ".encode()

    def padded(raw):
        return raw + b" " * (-len(raw) % 80)

    def about(start):
        day = "01JAN20:00:00:00"
        return f"{start:64}{day}{day:80}".encode()

    fields, columns = b"", []
    for name, cells in table.items():
        if is_number := cells.dtype.kind in "fi":
            columns.append([ibm_float(value) for value in cells.astype(float)])
        else:
            columns.append([x.encode().ljust(16) for x in cells.astype("string").fillna("")])
        field = (2 - is_number, 0, len(columns[-1][0]), len(columns), name.encode().ljust(8))
        fields += struct.pack(">hhhh8s", *field).ljust(140, b"\0")
    return b"".join(
        [
            card("LIBRARY") + about("SAS     SAS     SASLIB"),
            card("MEMBER", "000000000000000001600000000140") + card("DSCRPTR") + about("SAS"),
            card("NAMESTR", f"{len(columns):010}".ljust(30, "0")) + padded(fields) + card("OBS"),
            padded(b"".join(map(b"".join, zip(*columns, strict=True)))),
        ]
    )


SAVERS = {
    "csv": csv,
    "gzip": lambda t: gzip.compress(csv(t), mtime=0),
    "bzip2": lambda t: bz2.compress(csv(t)),
    "xz": lambda t: lzma.compress(csv(t), preset=0),
    "zip": lambda t: zipped({"d/t.csv": csv(t), "README.txt": "x", "__MACOSX/d/._t.csv": "\0"}),
    "parquet": lambda t: t.to_parquet(),
    "gzipped parquet": lambda t: gzip.compress(t.to_parquet(), mtime=0),
    "zipped xlsx": lambda t: zipped({"t.xlsx": written(lambda to: t.to_excel(to, index=False))}),
    "short header": lambda t: named_rows(t).to_csv(index_label=False).encode(),
    "R": lambda t: t.to_csv(index_label=False, sep=" ", na_rep="NA").encode(),
    "count above": lambda t: (
        f"{len(t)}\n"
        + named_rows(t).to_csv(index_label=False, sep=" ", na_rep="?").replace("\n", " \r\n", 1)
    ).encode(),
    "arff": lambda t: as_arff(t).encode(),
    "sparse arff": lambda t: as_arff(t, sparse=True, keywords=str.title).encode("cp1252"),
    "loud arff": lambda t: (
        as_arff(t, quote='"', keywords=str.upper, gap="\t").replace("\n", "\r\n").encode("utf-16")
    ),
    "two colons": lambda t: t.to_csv(index=False, sep="\t").replace("\t", "::").encode(),
    "ended lines": lambda t: t.to_csv(index=False, lineterminator=";\n").encode(),
    "json lines": lambda t: as_json(t, lines=True),
    "gzipped json lines": lambda t: gzip.compress(as_json(t, lines=True), mtime=0),
    "windows json": lambda t: (
        as_json(t, indent=2, force_ascii=False).decode().replace("\n", "\r\n").encode("utf-16")
    ),
    **{
        f"json by {orient}": partial(as_json, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "json by names": lambda t: as_json(named_rows(t), "index"),
    "json of rows": lambda t: json.dumps([list(t), *json.loads(as_json(t, "values"))]).encode(),
    "json of lists": lambda t: json.dumps(
        {name: json.loads(as_json(cells)) for name, cells in t.items()}
    ).encode(),
    "wrapped json": lambda t: json.dumps(wrapped(t)).encode(),
    "json stream": without_nulls,
    "feather": lambda t: written(t.to_feather),
    "arrow stream": as_stream,
    "stata 114": as_stata,
    "stata 118": partial(as_stata, version=118),
    "stata labels": lambda t: as_stata(t.astype({"y": "category"}), version=117),
    "xport": as_xport,
    "gzipped arff": lambda t: gzip.compress(as_arff(t).encode(), mtime=0),
}


@pytest.fixture
def load(tmp_path):
    def read(raw, **settings):
        (tmp_path / "file").write_bytes(raw.encode() if isinstance(raw, str) else raw)
        return catalog.for_study(Study(data=tmp_path / "file", **settings))

    return read


@pytest.mark.parametrize("name", list(SAVERS)[1:])
def test_random_tables_come_back_as_from_their_clean_csv(load, name):
    for seed in range(4):
        table = random_table(seed)
        clean = load(csv(table)).table
        assert clean.shape == table.shape
        found = load(SAVERS[name](table), task="y" if seed % 2 else None).table
        if "stata" in name:  # whose names have no spaces
            clean.columns = clean.columns.str.replace(" ", "_")
        pd.testing.assert_frame_equal(found, clean, check_exact=True)


def test_the_model_gets_the_same_bits_from_every_format(tmp_path):
    table, digests = random_table(0, rows=200).rename(columns=lambda x: x.replace(" ", "")), set()
    for save in SAVERS.values():
        (tmp_path / "file").write_bytes(save(table))
        study = Study(data=tmp_path / "file", task="y", sensitive="none", defense="none")
        digests.add(inputs_sha256(prepare(study).data))
    assert len(digests) == 1


def test_other_formats_train_the_model_of_the_clean_csv(tmp_path):
    def trained(raw):
        (tmp_path / "file").write_bytes(raw)
        settings = {"task": "y", "sensitive": "none", "defense": "none", "engine": "local"}
        result = fedlpl.run(Study(data=tmp_path / "file", rounds=2, clients=2, **settings))
        return result.runs[0].model_sha256

    table = random_table(0, rows=200)
    names = ("csv", "json lines", "feather", "stata labels", "xport")
    assert len({trained(SAVERS[name](table)) for name in names}) == 1
    assert trained(csv(table)) != trained(csv(random_table(1, rows=200)))


def npz():
    return written(lambda to: np.savez(to, x=np.ones((3, 2, 2), np.uint8), y=[0, 1, 2]))


LIBSVM = "# made up\n+1 qid:4 1:0.5 3:1.234 # why\n\n-1 qid:4\n-1 qid:9 2:-1e2 3:1\n"
SEEDS = {
    **{name: SAVERS[name] for name in ("R", "gzip", "zip", "parquet", "arff", "sparse arff")},
    **{name: SAVERS[name] for name in ("json lines", "json by split", "feather", "xport")},
    "stata": SAVERS["stata labels"],
    "libsvm": lambda _: LIBSVM.encode(),
    "npz": lambda _: npz(),
    "idx": lambda _: bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)]),
}


@pytest.mark.parametrize("name", SEEDS)
def test_any_damage_gives_a_table_or_an_input_error(load, tmp_path, name):
    (tmp_path / "labels").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 0, 1]))
    rng, whole, refused = np.random.default_rng(0), SEEDS[name](random_table(1, rows=6)), 0
    for _ in range(40):
        start = rng.integers(len(whole))
        noise = [rng.bytes(2), bytes(rng.choice(list(b"'\"{},%?\\ \n@"), 2).tolist()), b""]
        raw = whole[:start] + noise[rng.integers(3)] + whole[start + rng.choice([0, 2, 2, 9999]) :]
        try:
            assert len(load(raw, read="labels=labels"))
        except InputError:
            refused += 1
    assert refused


def test_libsvm_gives_dense_columns_by_the_files_own_indices(load):
    rows = {"x_1": [0.5, 0, 0], "x_2": [0, 0, -100], "x_3": [1.234, 0, 1], "label": [1, -1, -1]}
    for raw in (LIBSVM, LIBSVM.replace("\n", "\r").replace(" ", "\t").encode("utf-16")):
        assert load(raw).table.to_dict("list") == rows
    assert load(LIBSVM, kinds="qid=number").table["qid"].tolist() == [4, 4, 9]
    assert list(load("1 0:2 2:3\n0 1:4\n").table) == ["x_0", "x_1", "x_2", "label"]
    tags = load("0,2 1:1 2:2\n 1:3\n2 2:5\n").table[["label_0", "label_2"]]
    assert tags.to_numpy().tolist() == [[1, 1], [0, 0], [0, 1]]
    with pytest.raises(InputError, match="limit of 5,000 columns"):
        load("1 1:1 2000000000:1\n")
    assert load("7 10:30 17:00\n" * 5).table["column2"].tolist() == [10.5] * 5


def test_a_feature_that_one_libsvm_file_lacks_is_zero_there(tmp_path):
    (tmp_path / "a.libsvm").write_text("1 1:2 2:3\n")
    (tmp_path / "b.libsvm").write_text("0 1:4 3:5\n")
    table = catalog.for_study(Study(data=tmp_path)).table
    assert table[["x_1", "x_2", "x_3"]].to_numpy().tolist() == [[2, 3, 0], [4, 0, 5]]


def test_libsvm_gives_the_model_the_bits_of_its_csv(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 4)).round(5).clip(0), rng.choice([-1, 1], 200)
    dump_svmlight_file(x, y, str(tmp_path / "sparse"), zero_based=False)
    table = pd.DataFrame(x, columns=["x_1", "x_2", "x_3", "x_4"]).assign(label=y)
    table.map(lambda value: f"{value:.16g}").to_csv(tmp_path / "clean", index=False)
    settings = {"task": "label", "sensitive": "none", "defense": "none"}
    studies = [Study(data=tmp_path / name, **settings) for name in ("sparse", "clean")]
    assert len({inputs_sha256(prepare(study).data) for study in studies}) == 1


def test_stata_labels_make_classes_only_where_every_value_has_one(load):
    table = pd.DataFrame({"sex": [1, 2] * 15, "age": [*range(5, 92, 3), 99]})
    raw = as_stata(table, value_labels={"sex": {1: "m", 2: "f"}, "age": {99: "refused"}})
    found = load(raw, read="missing=refused").table
    assert found["sex"].tolist()[:2] == ["m", "f"]
    np.testing.assert_array_equal(found["age"], [*range(5, 92, 3), np.nan])
    twice = as_stata(table, value_labels={"sex": {1: "same", 2: "same"}})
    with pytest.raises(InputError, match="--read types=guessed"):
        load(twice)
    assert load(twice, read="types=guessed").table["sex"].tolist()[:2] == [1, 2]


@pytest.mark.parametrize("rows", range(2, 8))
def test_xport_keeps_zeros_and_last_rows_with_blank_cells(load, rows):
    table = pd.DataFrame({"n": np.arange(rows), "word": ["é", *[""] * (rows - 1)]})
    found = load(as_xport(table)).table
    assert found["n"].tolist() == list(range(rows))
    assert found["word"].dropna().tolist() == ["é"]
    with pytest.raises(InputError, match="several data sets"):
        load(as_xport(table) * 2)


def test_a_sas_file_whose_columns_pandas_loses_is_refused(load, monkeypatch):
    raw, frame = bytes(12) + b"\xc2\xea\x81\x60", pd.DataFrame({"a": [0.5, 2], "b": [b"x", b"y"]})
    monkeypatch.setattr(pd, "read_sas", lambda *_, **__: frame)
    assert load(raw).table.to_dict("list") == {"a": [0.5, 2], "b": ["x", "y"]}
    frame[""] = 0.0
    with pytest.raises(InputError, match="columns cannot all be found"):
        load(raw)


ARFF = "@relation r\n@attribute a numeric\n@attribute b {1,0,none}\n@attribute c string\n@data\n"


def test_arff_kinds_are_as_declared(load):
    dataset = load(ARFF + "1.234,none,7 % why\n?\t0\t8\n{0 2.5, 2 9}, {3}\n")
    assert [r.kind for r in dataset.readings] == ["number", "category", "number"]
    np.testing.assert_array_equal(dataset.table["a"], [1.234, np.nan, 2.5])
    assert dataset.table["b"].tolist() == ["none", "0", "1"]  # a sparse row's default is the first
    assert "1 rows have weights" in dataset.notices[0]


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (ARFF + "1,0,x\n\n2,5,x\n", "line 8: b is '5', which its @attribute does not list"),
        (ARFF + "{1 7}\n", "line 6: b is '7'"),
        (ARFF + "one,0,x\n", "line 6: a is 'one', which is no number"),
        (ARFF + "1,0\n", "line 6: it is not a row of 3"),
        (ARFF, "a header but no rows"),
        (ARFF.replace("@data", ""), "no @data"),
        (ARFF.replace("string", "relational"), "line 4: cannot read"),
        (ARFF.replace("none}", "x," * 500 + "a b"), "line 3: cannot read"),
        (ARFF.replace("string", "date") + "1,0,31/12/20\n", "line 6: c is '31/12/20'"),
        (gzip.compress(b"a,b\n1,2\n")[:-6], "damaged, or is no compressed"),
        (gzip.compress(gzip.compress(b"a,b\n1,2\n")), "compressed twice"),
        (zipped({"a.csv": "a\n1", "b.csv": "a\n1"}), "archive of a.csv, b.csv.*unpack it"),
        (written(lambda to: np.save(to, np.ones(3))), "numpy.savez"),
    ],
    ids=range(13),
)
def test_bad_files_get_their_cause(load, raw, words):
    with pytest.raises(InputError, match=words):
        load(raw, examples=True)


@pytest.mark.parametrize(
    "raw",
    [
        ARFF + "1,porphyria,x\n",
        ARFF + "porphyria,0,x\n",
        ARFF.replace("string", "date") + "1,0,porphyria\n",
        ARFF.replace("@data", "") + "1,0,porphyria\n",
        "porphyria since May\tsick\nnothing at all\twell\na cough\tsick\n",
        "Ada,porphyria\nBo,flu\nCy,gout\n",
        "61,porphyria,refused\n45,flu,1\n50,gout,2\n52,cold,3\n",
        '{"a": 1}\n{"a": porphyria}\n',
        '{"porphyria": [{"a": 1}], "flu": [{"b": 1}]}',
        "1 1:2 2:3\n1 1:2 2:3\n0 1:porphyria\n",
        zipped({"porphyria.png": "", "flu.png": ""}),
        written(
            lambda to: pd.DataFrame({"a": [1, 2]}).to_stata(
                to, value_labels={"a": dict.fromkeys([1, 2], "porphyria")}
            )
        ),
    ],
    ids=range(12),
)
def test_no_error_quotes_a_cell_unasked(load, raw):
    with pytest.raises(InputError) as error:
        load(raw, task="y")
    assert "porphyria" not in str(error.value).lower()


@pytest.mark.parametrize("name", ["gzip", "bzip2", "xz", "zip"])
def test_the_limit_on_size_is_on_the_unpacked_bytes(load, monkeypatch, name):
    raw = SAVERS[name](pd.DataFrame({"a": [1] * 5000, "b": 2}))
    monkeypatch.setattr(base, "MAX_BYTES", 2 * len(raw))
    with pytest.raises(InputError, match="more than the limit"):
        load(raw)
