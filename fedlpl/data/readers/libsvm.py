"""Reads LIBSVM's and SVMlight's sparse rows: a label, and INDEX:VALUE for each feature not 0."""

import io
import itertools
import re
from array import array
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from fedlpl.data.readers.content import Content, damaged
from fedlpl.data.readers.delimited import lines_of
from fedlpl.data.readers.grid import Grid, check_size
from fedlpl.data.readers.layout import HEAD
from fedlpl.data.readers.options import Options
from fedlpl.errors import InputError

_NUMBER = r"[-+]?\.?\d[-+.\deE]*+"
_LABELS = rf"{_NUMBER}(,{_NUMBER})*+"  # several, or none, if they are tags
_PAIR = rf"(qid|0|[1-9]\d*+):(?!0\d){_NUMBER}"  # and no time of day, such as 17:00
_LINE = re.compile(rf"\s*+({_LABELS}(\s++|$))?({_PAIR}(\s++|$))*+")
_QUERY = re.compile(r"qid:(\S+)")


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that holds a record, with its number."""
    lines = (line.partition("#")[0] for line in lines_of(text))
    return ((number, line) for number, line in enumerate(lines, start=1) if line.strip())


def is_libsvm(text: str) -> bool:
    """Whether most of the first lines are a label and INDEX:VALUE pairs, some with several."""
    lines = [line for _, line in itertools.islice(_statements(text), HEAD)]
    fitting = [line for line in lines if _LINE.fullmatch(line)]
    return 2 * len(fitting) > len(lines) and any(line.count(":") > 1 for line in fitting)


def read(content: Content, options: Options, wanted: Collection[str]) -> Grid:
    """Call each feature x_INDEX by the file's own index, so that several files agree."""
    from sklearn.datasets import load_svmlight_file

    lines, rows, has_tags = array("q"), io.BytesIO(), False
    queries: list[str | None] = []  # scikit-learn takes quadratic time over them
    for number, line in _statements(content.text):
        if not _LINE.fullmatch(line):
            raise InputError(
                f"{content}, line {number}: it is not a label and INDEX:VALUE pairs, as the other "
                "lines of this LIBSVM file are; correct it, or remove it"
            )
        first = line.split(maxsplit=1)[0]
        has_tags = has_tags or "," in first or ":" in first
        lines.append(number)
        queries.append(query[1] if (query := _QUERY.search(line)) else None)
        rows.write(f"{line.strip()}\n".encode())
    rows.seek(0)
    with damaged(content, "LIBSVM file", "give each line's indices in rising order"):
        features, labels = load_svmlight_file(rows, zero_based=True, multilabel=has_tags)
    tags = sorted({tag for own in labels for tag in own}) if has_tags else []
    start = 0 if (features.indices == 0).any() else 1
    check_size(content, len(lines), features.shape[1] - start + max(len(tags), 1))
    dense = features.tocsc().toarray()
    columns = {f"x_{index}": dense[:, index] for index in range(start, dense.shape[1])}
    if has_tags:
        columns |= {
            f"label_{tag:g}": np.array([tag in own for own in labels], "i1") for tag in tags
        }
    else:
        columns["label"] = labels
    grid = Grid(str(content), {}, lines, "line", sparse=True)
    grid.declared = dict.fromkeys(columns, "number")
    if any(queries):
        columns["qid"], grid.declared["qid"] = queries, "identifier"
    grid.columns = {name: pa.chunked_array([cells]) for name, cells in columns.items()}
    return grid
