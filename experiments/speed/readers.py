"""Time and memory of each reader, at a usual size and at ten times that, in fresh processes.

python experiments/speed/readers.py [FORMAT ...]
"""

import gzip
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image


def table(rows):
    """A label, ten decimals, and ten columns of five categories."""
    rng = np.random.default_rng(0)
    numbers = {f"x{n}": rng.normal(size=rows).round(4) for n in range(10)}
    words = {f"c{n}": rng.choice(list("abcde"), rows) for n in range(10)}
    return pd.DataFrame({**numbers, **words, "y": rng.choice(list("ab"), rows)})


def pictures(count):
    rng = np.random.default_rng(0)
    return rng.integers(256, size=(count, 28, 28), dtype="u1"), rng.integers(
        10, size=count, dtype="u1"
    )


def write_arff(path, rows, sparse=False):
    cells = table(rows)
    with path.open("w") as file:
        print("@relation speed", file=file)
        for name in cells:
            print("@attribute", name, "numeric" if name[0] == "x" else "{a,b,c,d,e}", file=file)
        print("@data", file=file)
        for row in cells.astype(str).to_numpy():
            given = ",".join(f"{place} {cell}" for place, cell in enumerate(row) if cell != "a")
            print(f"{{{given}}}" if sparse else ",".join(row), file=file)


def write_zip(path, rows):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", table(rows).to_csv(index=False))


def write_sites(path, rows):
    path.mkdir()
    for site, part in table(rows).groupby(np.arange(rows) % 10):
        part.to_csv(path / f"{site}.csv", index=False)


def write_npz(path, count):
    images, labels = pictures(count)
    with path.open("wb") as file:
        np.savez_compressed(file, images=images, labels=labels)


def write_idx(path, count):
    for name, array in zip(("images", "labels"), pictures(count), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        path.with_name(name).write_bytes(gzip.compress(header + array.tobytes(), 1))


def write_classes(path, count):
    for number, (image, label) in enumerate(zip(*pictures(count), strict=True)):
        (path / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path / str(label) / f"{number}.png")


def write_leaf(path, rows):
    rng = np.random.default_rng(0)
    users = {
        f"u{user}": {"x": rng.normal(size=(50, 20)).round(4).tolist(), "y": [0, 1] * 25}
        for user in range(rows // 50)
    }
    path.write_text(json.dumps({"users": list(users), "user_data": users}))


def write_libsvm(path, rows):
    from sklearn.datasets import dump_svmlight_file

    features = np.random.default_rng(0).normal(size=(rows, 20)).round(4).clip(0)
    dump_svmlight_file(features, np.arange(rows) % 2, str(path), query_id=np.arange(rows) // 50)


def write_cifar(path, count):
    records = np.random.default_rng(0).integers(256, size=(count, 3073), dtype="u1")
    records[:, 0] %= 10
    records.tofile(path)


def write_parquet_images(path, count):
    images, labels = pictures(count)
    files = []
    for image in images:
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        files.append({"bytes": file.getvalue(), "path": None})
    pd.DataFrame({"image": files, "label": labels}).to_parquet(path)


def write_parquet_lists(path, rows):
    features = np.random.default_rng(0).normal(size=(rows, 20)).round(4)
    pd.DataFrame({"x": list(features), "y": np.arange(rows) % 2}).to_parquet(path)


# Each format's writer, and its usual number of records.
FORMATS = {
    "short-header": (lambda path, rows: table(rows).to_csv(path, index_label=False), 30_000),
    "gzip": (lambda path, rows: table(rows).to_csv(path, index=False, compression="gzip"), 30_000),
    "zip": (write_zip, 30_000),
    "sites": (write_sites, 30_000),
    "arff": (write_arff, 30_000),
    "sparse-arff": (lambda path, rows: write_arff(path, rows, sparse=True), 30_000),
    "json": (lambda path, rows: table(rows).to_json(path, orient="records"), 30_000),
    "jsonl": (lambda path, rows: table(rows).to_json(path, orient="records", lines=True), 30_000),
    "leaf": (write_leaf, 30_000),
    "libsvm": (write_libsvm, 30_000),
    "stata": (lambda path, rows: table(rows).to_stata(path, write_index=False), 30_000),
    "feather": (lambda path, rows: table(rows).to_feather(path), 30_000),
    "lists": (write_parquet_lists, 30_000),
    "hub-images": (write_parquet_images, 3_000),
    "cifar": (write_cifar, 10_000),
    "npz": (write_npz, 60_000),
    "idx": (write_idx, 60_000),
    "classes": (write_classes, 3_000),
}


def load(path):
    """Print the CPU time, and how much the peak memory grows beyond that of the imports."""
    from fedlpl import Study
    from fedlpl.data.own_data import load as read

    started, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rows = len(read(Study(data=path)))
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024  # Linux counts KiB
    print(f"{rows:>8,} records: {time.process_time() - started:5.1f} s, {grown / 1e6:5.0f} MB")


def main(*arguments):
    if arguments[:1] == ("--write",):
        return FORMATS[arguments[1]][0](Path(arguments[2]), int(arguments[3]))
    if arguments[:1] == ("--load",):
        return load(arguments[1])
    for name in arguments or FORMATS:
        for size in (FORMATS[name][1], 10 * FORMATS[name][1]):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "images")  # as IDX needs; the others go by their contents
                print(f"{name:<13}", end="", flush=True)
                for step in (["--write", name, path, str(size)], ["--load", path]):
                    subprocess.run([sys.executable, __file__, *step], check=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
