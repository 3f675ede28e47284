"""The Parquet files that hold a row for each scored image."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hla_vit.evaluation.metrics import AFFECT, softmax
from hla_vit.evaluation.scoring import Scored
from hla_vit.files import replacing
from hla_vit.outputs import MARK

_OF_THE_INDEX = ["key", "source", "label", "copy_of_train"]
_OF_CLASSES = ["predicted", "confidence", "probabilities"]
_OF_EMBEDDINGS = ["embedding", "tsne_x", "tsne_y"]
_OPTIONAL = {"split", "pack", "vote_loss", *AFFECT, *(f"predicted_{axis}" for axis in AFFECT)}


def _write(scored: Scored, columns: dict[str, Any], path: Path) -> None:
    split, names = scored.split, [*_OF_THE_INDEX]
    if len(split.names) > 1:
        names.append("split")
    if len(split.pack.names) > 1:
        names.append("pack")
    table = split.columns(*names).take(scored.rows)
    for name, column in ({"trained_on": pa.array(scored.trained)} | columns).items():
        table = table.append_column(name, column)
    with replacing(path) as partial:
        pq.write_table(table.replace_schema_metadata({"generator": MARK}), partial)


def _numbers(names: list[str], values: np.ndarray) -> dict[str, pa.Array]:
    """Columns in which NaN is null."""
    return {name: pa.array(column, from_pandas=True) for name, column in zip(names, values.T, strict=True)}


def write_predictions(scored: Scored, path: Path) -> None:
    columns = {}
    if classes := scored.classes:
        probabilities = softmax(scored.fused)
        columns = {
            "predicted": pa.array(np.array(classes)[scored.fused.argmax(1)]),
            "confidence": pa.array(probabilities.max(1)),
            "probabilities": pa.StructArray.from_arrays(list(probabilities.T), classes),
        } | {
            f"{stream}_logits": pa.StructArray.from_arrays(list(logits.T), classes)
            for stream, logits in zip(scored.model.network.streams, scored.logits, strict=True)
        }
    if scored.vote_losses is not None:
        columns["vote_loss"] = pa.array(scored.vote_losses)
    if scored.true_affect is not None:
        columns |= _numbers([*AFFECT], scored.true_affect)
    if scored.affect is not None:
        columns |= _numbers([f"predicted_{axis}" for axis in AFFECT], scored.affect)
    _write(scored, columns, path)


def write_embeddings(scored: Scored, points: np.ndarray, path: Path) -> None:
    """`points` are the images' places in the t-SNE plot."""
    assert scored.embeddings is not None
    embeddings = pa.FixedSizeListArray.from_arrays(scored.embeddings.ravel(), scored.embeddings.shape[1])
    _write(scored, {"embedding": embeddings} | _numbers(["tsne_x", "tsne_y"], points), path)


def _has_only(schema: pa.Schema, columns: list[str]) -> bool:
    """Not if the user has added to the table, which keeps its mark, or saved it again from pandas."""
    names = [name for name in schema.names if not name.endswith("_logits") and name not in _OPTIONAL]
    is_marked = schema.metadata == {b"generator": MARK.encode()}
    return is_marked and names == [*_OF_THE_INDEX, "trained_on", *columns]


def is_our_predictions(path: Path) -> bool:
    schema = pq.read_schema(path)
    if not schema.metadata:  # Version 0.1.0 wrote no mark, but these very columns.
        return [name for name in schema.names if not name.endswith("_logits")] == _OF_THE_INDEX + _OF_CLASSES
    return _has_only(schema, _OF_CLASSES) or ("predicted_valence" in schema.names and _has_only(schema, []))


def is_our_embeddings(path: Path) -> bool:
    return _has_only(pq.read_schema(path), _OF_EMBEDDINGS)
