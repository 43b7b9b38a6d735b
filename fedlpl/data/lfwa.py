"""LFWA+: the faces of Labeled Faces in the Wild, joined to their attributes."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fedlpl.common.words import listed
from fedlpl.data import lfw_attributes, lfw_images
from fedlpl.data.dataset import Dataset
from fedlpl.data.faults import MAX_NAMED, abridged
from fedlpl.data.fetch import Archive
from fedlpl.data.source import KnownDataset, Verification, place
from fedlpl.errors import InputError

CREDIT = (
    "Labeled Faces in the Wild (Huang, Ramesh, Berg and Learned-Miller), with the attributes of "
    "LFWA+ (Liu, Luo, Wang and Tang) and of Kumar, Berg, Belhumeur and Nayar"
)
PERSON = "identity"
# The address and checksum are those of scikit-learn's `fetch_lfw_people`.
FUNNELED = Archive(
    url="https://ndownloader.figshare.com/files/5976015",
    sha256="b47c8422c8cded889dc5a13418c4bc2abbda121092b3533a83306f90d900100a",
    folder="lfw_funneled",
)
_PUBLISHED_ROWS = 13_143
_SENSITIVE = ("Male", "White", "Pale_Skin")
_SEE_ALL = "`fedlpl data verify lfwa` names them all"


def load(folder: Path | None) -> Dataset:
    """Read the faces, and join them to their attributes."""
    root, files = _parts(folder)
    labels = lfw_attributes.read_attributes(files)
    on_disk = set(lfw_images.image_names(root))
    if absent := _absent_images(labels, on_disk, root):
        raise abridged(absent, _SEE_ALL)
    try:
        images = lfw_images.read_images(root, list(labels.index))
    except InputError as error:
        raise abridged(error.problems, _SEE_ALL) from None
    columns = {
        str(name): pd.Categorical.from_codes(
            column.fillna(-1).to_numpy(int), pd.Index(["no", "yes"])
        )
        for name, column in labels.items()
    }
    columns[PERSON] = pd.Categorical([name.partition("/")[0] for name in labels.index])
    return Dataset(
        name="lfwa",
        table=pd.DataFrame(columns),
        credit=f"{CREDIT}; images from {root.name}",
        task="Smiling",
        sensitive=tuple(name for name in _SENSITIVE if name in columns),
        images=images,
        modality="image",
        person=PERSON,
        model="cnn256",
        notices=_notices(labels, on_disk, MAX_NAMED),
    )


def verify(folder: Path | None) -> Verification:
    """Check every file, never from the cache, and name every fault."""
    root, files = _parts(folder)
    on_disk = set(lfw_images.image_names(root))
    rows, faults = None, []
    notices: tuple[str, ...] = ()
    try:
        labels = lfw_attributes.read_attributes(files)
        rows, notices = len(labels), _notices(labels, on_disk, most_named=None)
        faults += _absent_images(labels, on_disk, root)
    except InputError as error:
        faults += error.problems
    try:
        lfw_images.decode_all(root, sorted(on_disk))
    except InputError as error:
        faults += error.problems
    checks = (
        *(f"{path.name} parses" for path in files),
        f"all {len(on_disk):,} images in {root.name} decode",
        "every label row has its image",
    )
    return Verification(rows, checks, tuple(faults), notices)


def lacks(folder: Path | None) -> list[str]:
    """Say which of the images and the attributes are missing, and where to get them."""
    where = place(folder, "lfw")
    lacking = []
    if folder is None or not lfw_images.find_folder(folder):
        lacking.append(
            "the aligned LFW images are missing; run `fedlpl data fetch lfwa`, or unpack "
            f"lfw-deepfunneled.tgz or lfw-funneled.tgz in {where}"
        )
    if folder is None or not lfw_attributes.find_files(folder):
        lacking.append(
            "the LFW attributes are missing; get lfw_att_40.mat and lfw_att_73.mat (the LFWA+ "
            "link at https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html) or "
            "https://www.cs.columbia.edu/CAVE/databases/pubfig/download/lfw_attributes.txt, "
            f"and put any of them in {where}"
        )
    return lacking


def downloads(folder: Path) -> list[Archive]:
    """Return the archive of images, unless they are there."""
    return [] if lfw_images.find_folder(folder) else [FUNNELED]


def _parts(folder: Path | None) -> tuple[Path, list[Path]]:
    root = lfw_images.find_folder(folder) if folder else None
    files = lfw_attributes.find_files(folder) if folder else []
    if root is None or not files:
        raise InputError(lacks(folder))
    return root, files


def _absent_images(labels: pd.DataFrame, on_disk: set[str], root: Path) -> list[str]:
    return [
        f"{name} has a label row, but no image in {root}; restore it from LFW's archive"
        for name in labels.index
        if name not in on_disk
    ]


def _notices(labels: pd.DataFrame, on_disk: set[str], most_named: int | None) -> tuple[str, ...]:
    def counted(names: Sequence[str]) -> str:
        return f"({len(names):,}): {listed(names, most_named)}"

    notices = []
    if unlabeled := sorted(on_disk.difference(labels.index)):
        notices.append(f"images with no label row are left out {counted(unlabeled)}")
    if partial := list(labels.index[labels.isna().any(axis="columns")]):
        notices.append(
            f"images that some attribute file omits have missing values {counted(partial)}"
        )
    if len(labels) != _PUBLISHED_ROWS:
        notices.append(f"there are {len(labels):,} label rows; LFWA+ has {_PUBLISHED_ROWS:,}")
    return tuple(notices)


SOURCE = KnownDataset("lfw", load, verify, lacks, downloads)
