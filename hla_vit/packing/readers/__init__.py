"""Recognises a source's layout and reads it into samples with named labels."""

from collections.abc import Callable
from pathlib import Path

from hla_vit.errors import UserError, some
from hla_vit.packing.labels import ORDERS, names_for
from hla_vit.packing.readers import affectnet, fer, folders, parquet, rafdb, table, tars, yolo
from hla_vit.packing.readers.base import PackOptions, Source, has_rafdb_names, known_order
from hla_vit.packing.readers.tree import TAR_SUFFIXES, Tree
from hla_vit.packing.tables import UnknownTable, is_table, read_columns

Reader = Callable[[Tree, PackOptions], Source]

_READERS: dict[str, Reader] = {
    "ferplus": fer.read_ferplus,
    "fer2013": fer.read_fer2013,
    "ferplus-folders": fer.read_folders,
    "parquet": parquet.read,
    "webdataset": tars.read,
    "yolo": yolo.read,
    "table": table.read,
    "folders": folders.read,
}
# These name a dataset, which comes in several layouts.
FORMATS = ("auto", "affectnet", "rafdb", *_READERS)


def _holds_pixels(tree: Tree) -> bool:
    if tree.named(fer.PIXEL_FILE):
        return True
    try:
        return bool(tree.single_file and read_columns(Path(tree.path(tree.single_file)), ("pixels",)))
    except UnknownTable:
        return False


def _recognise(tree: Tree, options: PackOptions) -> Reader | None:
    lone_table = tree.single_file and (
        is_table(tree.single_file) or tree.single_file.lower().endswith(".txt")
    )
    has_images = bool(tree.images or options.images or lone_table)
    if tree.ending("_exp.npy"):
        return affectnet.read_later_release
    if (lone_table or not tree.single_file) and _holds_pixels(tree):
        return fer.read_ferplus if fer.vote_file(tree) else fer.read_fer2013
    if has_images:
        if tree.images and tree.named(fer.FOLDER_LABELS):
            return fer.read_folders
        if tree.named(fer.VOTE_FILE):
            return fer.read_ferplus
        if tree.named(rafdb.LIST_FILE):
            return rafdb.read
        if affectnet.list_files(tree):
            return affectnet.read_first_release
        if tree.named(r"labels/.+\.txt") and tree.named(r"images/.+"):
            return yolo.read
    if any(map(tree.holds_samples, tree.ending(*TAR_SUFFIXES)[:1])):
        return tars.read
    if tree.ending(".parquet"):
        return parquet.read
    if has_images:
        return table.read if lone_table or table.label_files(tree, options) else folders.read
    return None


def _choose_reader(tree: Tree, options: PackOptions) -> Reader:
    if options.format not in FORMATS:
        raise UserError(f"--format '{options.format}' is unknown. Choose one of {', '.join(FORMATS)}.")
    if options.format == "webdataset":
        return tars.read
    for _ in range(3):  # RAF-DB comes as a zip that holds zips.
        if (reader := _recognise(tree, options)) or not tree.unpack_archives():
            break
    if tree.named(fer.VOTE_FILE) and not reader:
        reader = fer.read_ferplus  # Says which file is missing.
    if reader := _READERS.get(options.format, reader):
        return reader
    raise UserError(
        f"{tree.source} holds no dataset that hla-vit knows (it has {some(tree.names) or 'no files'}). "
        "Give class folders, a CSV of path and label, or FERPlus, RAF-DB or AffectNet with its images."
    )


def read_source(location: str, options: PackOptions, scratch: Path) -> Source:
    tree = Tree(location, scratch)
    reader = _choose_reader(tree, options)
    source = reader(tree, options)
    if not source.samples:
        raise UserError(
            f"{location} holds no labelled images in the {source.dataset} layout. Check --format."
        )
    order = known_order(source, options)
    names = names_for((sample.label for sample in source.samples), order)
    source.samples = [sample._replace(label=names[sample.label]) for sample in source.samples]
    if order is ORDERS["affectnet"] or options.format == "affectnet":
        source.dataset = "affectnet"
        affectnet.apply_protocol(source, options)
    elif has_rafdb_names(source) or options.format == "rafdb":
        source.dataset = "rafdb"
    elif "affectnet" in location.lower().rstrip("/").rpartition("/")[2].replace("_", "").replace("-", ""):
        source.notes.append(
            "This looks like a copy of AffectNet. Most copies are small subsets, whose scores are not "
            "AffectNet scores. --format affectnet applies its protocol and compares the counts."
        )
    return source
