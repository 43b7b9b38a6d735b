"""Every format gives the table of the clean CSV, and any bytes give a table or an InputError."""

import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest

from fedlpl import InputError, Study
from fedlpl.data import catalog
from fedlpl.data.readers import content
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
        pd.testing.assert_frame_equal(found, clean, check_exact=True)


def test_the_model_gets_the_same_bits_from_every_format(tmp_path):
    table, digests = random_table(0, rows=200), set()
    for save in SAVERS.values():
        (tmp_path / "file").write_bytes(save(table))
        study = Study(data=tmp_path / "file", task="y", sensitive="none", defense="none")
        digests.add(inputs_sha256(prepare(study)))
    assert len(digests) == 1


def npz():
    return written(lambda to: np.savez(to, x=np.ones((3, 2, 2), np.uint8), y=[0, 1, 2]))


SEEDS = {
    **{name: SAVERS[name] for name in ("R", "gzip", "zip", "parquet", "arff", "sparse arff")},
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
        (ARFF + "1,0,x\n\n2,5,x\n", "line 8: a value is not among"),
        (ARFF + "one,0,x\n", "line 6: a numeric attribute"),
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
    ids=range(12),
)
def test_bad_files_get_their_cause(load, raw, words):
    with pytest.raises(InputError, match=words):
        load(raw)


@pytest.mark.parametrize("name", ["gzip", "bzip2", "xz", "zip"])
def test_the_limit_on_size_is_on_the_unpacked_bytes(load, monkeypatch, name):
    raw = SAVERS[name](pd.DataFrame({"a": [1] * 5000, "b": 2}))
    monkeypatch.setattr(content, "MAX_BYTES", 2 * len(raw))
    with pytest.raises(InputError, match="more than the limit"):
        load(raw)
