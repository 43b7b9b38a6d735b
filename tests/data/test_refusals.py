"""A file that is not read is named, and is never taken for a delimited table."""

import gzip
import io
import pickle
import sqlite3
import tarfile
import wave

import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from PIL import Image
from scipy import io as scipy_io
from scipy import sparse

from fedlpl import InputError, Study
from fedlpl.data import catalog

TABLE = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]})
ONES = np.ones((3, 2))
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 1234\n"


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def wav(to):
    with wave.open(to, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(200))


def hdf5(to):
    with h5py.File(to, "w") as file:
        file["x"] = ONES


def tar(to):
    with tarfile.open(fileobj=to, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


def database():
    connection = sqlite3.connect(":memory:")
    TABLE.to_sql("people", connection)
    return connection


FILES = [
    ("Git LFS pointer", POINTER),
    ("Git LFS pointer", POINTER.replace("\n", "\r\n").encode("utf-16")),
    ("YAML", "- a: 1\n  b: x, y\n" * 30),
    ("Vowpal Wabbit", "1 | price:.23 rooms:4\n0 | price:.18 rooms:2\n" * 9),
    ("git-annex", "/annex/objects/MD5E-s12--ab.csv\n"),
    *(("pickle", pickle.dumps({"a": [1, 2]}, protocol)) for protocol in (0, 2, 5)),
    ("pickle", gzip.compress(pickle.dumps(TABLE))),
    ("PyTorch", written(lambda to: torch.save(torch.ones(2), to))),
    ("safetensors", safetensors.numpy.save({"x": ONES})),
    ("audio", written(wav)),
    ("audio", b"ID3\x04\0\0\0\0"),
    ("video", b"\0\0\0\x18ftypmp42"),
    *(
        ("an image", written(lambda to, form=form: Image.new("L", (4, 4)).save(to, form)))
        for form in ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
    ),
    ("PDF", written(lambda to: Image.new("L", (4, 4)).save(to, "PDF"))),
    ("DICOM", bytes(128) + b"DICM\x02\0"),
    ("NIfTI", gzip.compress(b"\x5c\x01".ljust(344, b"\0") + b"n+1\0")),
    ("SPSS", b"$FL2@(#) SPSS DATA FILE\x02\0\0\0"),
    ("R data", gzip.compress(b"RDX3\nX\n\0\0\0\x03")),
    ("R data", gzip.compress(b"X\n\0\0\0\x03\0\x04")),
    ("HDF5", written(hdf5)),
    ("MATLAB", written(lambda to: scipy_io.savemat(to, {"x": ONES}))),
    ("Matrix Market", written(lambda to: scipy_io.mmwrite(to, ONES))),
    ("sparse matrix", written(lambda to: sparse.save_npz(to, sparse.csr_array(ONES)))),
    ("SQLite", database().serialize()),
    ("SQL script", "\n".join(database().iterdump())),
    ("tar archive", written(tar)),
    ("no SAS data set", bytes(12) + b"\xc2\xea\x81\x60" + bytes(400)),
    ("web page", TABLE.to_html()),
    ("web page", "\n\n<!DOCTYPE html>\n<html><p>Sign in, please</p></html>"),
    ("XML", TABLE.to_xml(parser="etree")),
    ("XML", TABLE.to_xml(parser="etree", xml_declaration=False)),
    ("sktime", "# made up\n@problemName a\n@classLabel true u d\n@data\n1,2:3,4:u\n1,2:3,4:d\n"),
    ("sktime", "@relation a\n@attribute name string\n@frequency daily\n@data\nT1:1,2,3\n"),
    ("Python's spelling", "\n".join(map(str, TABLE.to_dict("records")))),
    ("fastText", "__label__a it is, I think\n__label__b it is not, he says\n"),
    ("text but no table", "one\ntwo\nthree\n"),
    ("text but no table", "Dear all,\nthe data, as ever,\nare late. We\nare sorry.\nYours\nA\n"),
    ("in no format that is read", bytes(range(256))),
]


@pytest.mark.parametrize(("words", "raw"), FILES, ids=[words for words, _ in FILES])
def test_a_file_is_refused_by_its_name(tmp_path, words, raw):
    (tmp_path / "data.csv").write_bytes(raw.encode() if isinstance(raw, str) else raw)
    with pytest.raises(InputError, match=rf"data\.csv is [^;]*{words}.*; \w+"):
        catalog.for_study(Study(data=tmp_path / "data.csv"))


@pytest.mark.parametrize(
    ("name", "raw", "words"),
    [
        ("1.wav", written(wav), "2 .wav files, of which the first is audio"),
        ("1.dcm", bytes(128) + b"DICM", "DICOM"),
        ("1.csv", b"a,b\n1,2\n", "are in 2 folders below it"),
    ],
    ids=range(3),
)
def test_a_folder_is_refused_by_what_it_holds(tmp_path, name, raw, words):
    for label in ("yes", "no"):
        (tmp_path / label).mkdir()
        (tmp_path / label / name).write_bytes(raw)
    with pytest.raises(InputError, match=words):
        catalog.for_study(Study(data=tmp_path))
