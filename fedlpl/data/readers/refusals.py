"""The kinds of file that are known but not read: how to tell each, and what to do instead."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from fedlpl.data.readers.base import STREAMS

_SAVEZ = "save the records as one array, with their labels: numpy.savez(FILE, x=..., y=...)"
_EXPORT = "export its table as CSV"
_UNPACK = "unpack it, and pass the folder or one file"


@dataclass(frozen=True)
class Refusal:
    """A kind of file. `mark` is a pattern that its start matches."""

    name: str
    mark: str
    remedy: str


IMAGE = Refusal(
    "an image",
    r"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM....\0\0\0\0|RIFF....WEBP|P[4-6]\s"
    r"|....ftyp(avif|hei[cx]|mif1)|\0\0\0\x0cjP  ",
    "pass a folder that holds a folder of images for each class, or --data TABLE --images FOLDER",
)
_PICKLE = Refusal(
    "a Python pickle",
    r"\x80[\x02-\x05]",
    "it is not opened, since that can run any code. If you trust it, load it yourself, and save a "
    f"table with pandas.read_pickle(FILE).to_parquet(NEW), or {_SAVEZ}",
)
UNKNOWN = Refusal(
    "not text, and in no format that is read",
    "",
    f"{_EXPORT} or Parquet. If it is text after all, pass --read encoding=NAME, such as utf-16-le",
)

# These match bytes, as Latin-1.
_BINARY = (
    IMAGE,
    _PICKLE,
    Refusal(
        "audio",
        r"(RIFF|RF64)....WAVE|fLaC|OggS|ID3[\x02-\x04]|\xff[\xf1-\xf3\xf9-\xfb]|FORM....AIF"
        r"|....ftypM4A|NIST_1A|\.snd",
        f"load the sounds, as with soundfile.read, cut or pad them to one length, and {_SAVEZ}",
    ),
    Refusal(
        "a video",
        r"....ftyp|RIFF....AVI |\x1aE\xdf\xa3|\0\0\x01\xba",
        f"save frames as images, or take equally many of each video and {_SAVEZ}",
    ),
    Refusal(
        "a DICOM scan",
        r".{128}DICM",
        f"load each with pydicom.dcmread(FILE).pixel_array, and {_SAVEZ}",
    ),
    Refusal(
        "a NIfTI volume",
        r".{344}n[+i]1\0|....n[+i]2\0",
        f"load each with nibabel.load(FILE).get_fdata(), and {_SAVEZ}",
    ),
    Refusal(
        "an EDF or BDF recording",
        r"0 {7}.{160}\d\d\.\d\d\.|\xffBIOSEMI",
        f"load it with mne.io.read_raw, cut it into windows of one length, and {_SAVEZ}",
    ),
    Refusal(
        "an SPSS file",
        r"\$FL[23]",
        "save it as CSV in SPSS, or install pyreadstat and run "
        "pandas.read_spss(FILE).to_parquet(NEW)",
    ),
    Refusal(
        "an R data file",
        r"RD[ABX][23]\n|[BX]\n\0\0\0[\x02\x03]",
        "open it in R with load or readRDS, and run write.csv(TABLE, NEW, row.names = FALSE)",
    ),
    Refusal(
        "a SAS transport file of version 8 or from PROC CPORT",
        r"HEADER RECORD\*{7}LIBV8|\*\*COMPRESSED\*\*",
        f"open it in SAS, and {_EXPORT}",
    ),
    Refusal(
        "a MATLAB file",
        r"MATLAB \d\.\d MAT-file",
        f"load it with scipy.io.loadmat, or from version 7.3 with h5py.File, and {_SAVEZ}",
    ),
    Refusal(
        "an HDF5 file",
        r"\x89HDF\r\n",
        f"load its arrays with h5py.File, and {_SAVEZ}; or, if pandas wrote it, run "
        "pandas.read_hdf(FILE).to_parquet(NEW)",
    ),
    Refusal("a NetCDF file", r"CDF[\x01\x02\x05]", f"load it with xarray, and {_SAVEZ}"),
    Refusal(
        "an SQLite database",
        r"SQLite format 3\0",
        "export one table: sqlite3 -header -csv FILE 'SELECT * FROM NAME' > NEW.csv",
    ),
    Refusal("a DuckDB or Access database", r".{8}DUCK|....Standard (Jet|ACE) DB", _EXPORT),
    Refusal("an ORC file", r"ORC[^ -~]", "run pandas.read_orc(FILE).to_parquet(NEW)"),
    Refusal("an Avro file", r"Obj\x01", f"load it with fastavro, and {_EXPORT}"),
    Refusal(
        "an old .xls workbook, or one with a password",
        r"\xd0\xcf\x11\xe0",
        "save it as xlsx or CSV, with no password",
    ),
    Refusal("one NumPy array, with no labels", r"\x93NUMPY", _SAVEZ),
    Refusal("a safetensors file", r'....\0\0\0\0\{"', f"load its tensors, and {_SAVEZ}"),
    Refusal("a tar archive", r".{257}ustar(\0|  \0)", _UNPACK),
    Refusal(
        "a 7z, RAR, Zstandard, LZ4 or .Z archive",
        r"7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|\x04\"M\x18|\x1f\x9d",
        _UNPACK,
    ),
    Refusal(
        "compressed twice", "|".join(re.escape(mark.decode("latin-1")) for mark in STREAMS), _UNPACK
    ),
    Refusal("a PDF document", r"%PDF-\d", "get its table from whoever made it, as CSV or xlsx"),
)
# These match text, after any blanks. Of a long one they see the start and the end.
_TEXT = (
    Refusal(
        "a Git LFS pointer, which stands in for the real file",
        r"version https://git-lfs\S+\s+oid ",
        "fetch that by running `git lfs pull` in its repository",
    ),
    Refusal(
        "a git-annex pointer, which stands in for the real file",
        r"[./]*(\.git)?/annex/objects/",
        "fetch that with `git annex get` or `datalad get`",
    ),
    Refusal(
        "a web page",
        r"(?i:(<\?xml[^>]*>\s*)?<(!doctype html|html|table|head|body|meta)[\s>])",
        "if it came in place of a download, fetch the raw file. If it shows the table, install "
        "lxml and run pandas.read_html(FILE)[0].to_csv(NEW, index=False)",
    ),
    Refusal(
        "an XML document",
        # A header may have names such as <DATE>,<OPEN>.
        r"<[?!]|<[\w:.-]+[\s>/].*</[\w:.-]+>\s*\Z",
        "run pandas.read_xml(FILE, parser='etree').to_csv(NEW, index=False)",
    ),
    Refusal(
        "a file of time series from sktime or aeon",
        r"([#%][^\r\n]*+\s*+)*+(?i:@problemname|(@[^\r\n]*+\s*+)*?@frequency)\s",
        f"load it with aeon.datasets.load_from_ts_file or load_from_tsf_file, and {_SAVEZ}",
    ),
    Refusal(
        "Python's spelling of records, which is not JSON",
        r"\[?\{'[^'\r\n]*': ",
        "read it with ast.literal_eval, and write it with json.dump",
    ),
    Refusal(
        "a Matrix Market file", r"%%MatrixMarket", f"load it with scipy.io.mmread, and {_SAVEZ}"
    ),
    Refusal(
        "an SQL script",
        r"((--|/\*)[^\r\n]*+\s*+)*+(CREATE|DROP|INSERT|PRAGMA|BEGIN|SET) [^\0]*(TABLE|INTO) ",
        f"run it in its database, and {_EXPORT}",
    ),
    Refusal(
        "fastText's labeled text",
        r"__label__\S+ [^\t\r\n]*+(?!\t)",
        "put a tab after each line's label",
    ),
    Refusal(
        "a YAML document",
        r"(---\s++)?(\w+:\s++)?- \w+: ",
        "load it with yaml.safe_load, and write it with json.dump",
    ),
    Refusal(
        "Vowpal Wabbit's text",
        r"-?\d[^|,;\t\r\n]*+\|\w* \w+:[-.\d]+ ",
        "write it as CSV, with a column for each feature",
    ),
    Refusal("an SPSS portable file", r".{0,60}SPSS PORT FILE", "save it as CSV in SPSS or PSPP"),
    Refusal("an RTF document", r"\{\\rtf", "save it as plain text"),
    Refusal(_PICKLE.name, r"(\([dl]p\d|c[\w.]+\r?\n\w+\r?\np\d)\r?\n", _PICKLE.remedy),
)
# These match the name of a file in a zip archive.
_ARCHIVES = (
    Refusal(
        "a file of PyTorch",
        r"[^/]*/data\.pkl$",
        f"load it yourself with torch.load, and {_SAVEZ}",
    ),
    Refusal("an OpenDocument file", r"content\.xml$", "save it as xlsx or CSV"),
    Refusal("an xlsb workbook", r"xl/workbook\.bin$", "save it as xlsx or CSV"),
    Refusal("a Word or PowerPoint file", r"(word|ppt)/.*\.xml$", "copy its table to a workbook"),
    Refusal(
        "a sparse matrix of SciPy, with no labels",
        r"indptr\.npy$",
        "write both with sklearn.datasets.dump_svmlight_file(MATRIX, LABELS, NEW)",
    ),
)


def of_bytes(head: bytes) -> Refusal | None:
    """Return the kind of binary file that starts so, if it is one that is not read."""
    return _first(_BINARY, [head[:512].decode("latin-1")])


def of_text(text: str) -> Refusal | None:
    """Return the kind of text that this is, if it is one that is not read."""
    ends = text if len(text) < 2**17 else text[: 2**16] + text[-(2**10) :]
    return _first(_TEXT, [ends.lstrip()])


def of_members(names: Iterable[str]) -> Refusal | None:
    """Return the kind of zip archive that holds these files, if it is one that is not read."""
    return _first(_ARCHIVES, list(names))


def _first(refusals: Iterable[Refusal], starts: list[str]) -> Refusal | None:
    for refusal in refusals:
        if any(re.match(refusal.mark, start, re.S) for start in starts):
            return refusal
    return None
