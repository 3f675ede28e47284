"""An evaluation's figures for a paper, as PDF: the normalised confusion matrix and a t-SNE plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hla_vit.evaluation.scoring import Scored
from hla_vit.outputs import MARK, check_ours
from hla_vit.report.figures import has_mark, new_figure, save_figure, shortened

_MARK = f"{MARK} figure of an evaluation"
_MOST_NAMED_CLASSES = 30
_MOST_POINTS, _FEWEST_POINTS = 5000, 4
_MARKERS = "o^s"  # With ten colours, they tell thirty classes apart.


def check_replaceable(path: Path) -> None:
    check_ours([path], lambda existing: has_mark(existing, _MARK))


def draw_confusion(path: Path, classes: Sequence[str], confusion: Sequence[Sequence[int]]) -> None:
    """Each row is in percent of its class's images. A class without images has no row."""
    counts, names = np.array(confusion), list(map(shortened, classes))
    present = np.flatnonzero(counts.sum(1))
    shares = 100 * counts[present] / counts[present].sum(1, keepdims=True)
    is_named = len(classes) <= _MOST_NAMED_CLASSES
    margin = 0.8 + max(map(len, names)) / 14
    width, height = (max(2.5, 0.5 * side) + margin for side in shares.shape[::-1]) if is_named else (7, 7)
    with new_figure(width + 0.9, height, "compressed") as figure:
        axes = figure.subplots()
        axes.set(title="Confusion matrix", xlabel="predicted class", ylabel="true class")
        axes.spines[:].set_visible(True)
        cells = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, interpolation="none")
        figure.colorbar(cells, label="% of the true class")
        if is_named:
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(len(present)), [names[row] for row in present])
            for (row, column), share in np.ndenumerate(shares):
                colour = "white" if share > 55 else "black"
                axes.text(
                    column, row, f"{share:.1f}", color=colour, ha="center", va="center", in_layout=False
                )
        save_figure(figure, path, _MARK)


def tsne_points(embeddings: np.ndarray, shown: np.ndarray | None = None) -> np.ndarray:
    """(image, 2), seeded. NaN for an image that is not `shown`, or not in the sample of a large split."""
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    candidates = np.arange(len(embeddings)) if shown is None else np.flatnonzero(shown)
    rows = np.sort(np.random.RandomState(0).permutation(candidates)[:_MOST_POINTS])
    points, features = np.full((len(embeddings), 2), np.nan, np.float32), embeddings[rows]
    # t-SNE divides by the features' spread, and has nothing to arrange among so few.
    if len(rows) < _FEWEST_POINTS or features.shape[1] < 2 or not np.ptp(features, axis=0).any():
        points[rows] = 0
        return points
    reduced = PCA(min(50, *features.shape), random_state=0).fit_transform(features)
    points[rows] = TSNE(perplexity=min(30, (len(rows) - 1) / 3), random_state=0).fit_transform(reduced)
    return points


def draw_tsne(path: Path, points: np.ndarray, scored: Scored) -> None:
    """Coloured by the true class, or by the true valence if no classes are scored."""
    drawn = np.isfinite(points).all(1)
    valence = None if scored.classes or scored.true_affect is None else scored.true_affect[:, 0]
    if valence is not None:
        drawn &= np.isfinite(valence)
    style = {"s": np.clip(12_000 / (drawn.sum() or 1), 5, 30), "linewidths": 0, "alpha": 0.8}
    labels = np.unique(scored.labels[drawn])
    with new_figure(6.4, 4.8) as figure:
        axes = figure.subplots()
        axes.set(title=f"t-SNE of the embeddings of {drawn.sum():,} images", xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
        if valence is not None:
            dots = axes.scatter(*points[drawn].T, c=valence[drawn], cmap="coolwarm", vmin=-1, vmax=1, **style)
            figure.colorbar(dots, label="true valence")
        elif len(labels) > _MOST_NAMED_CLASSES:
            axes.scatter(*points[drawn].T, c=scored.labels[drawn] % 20, cmap="tab20", **style)
        else:
            groups = [
                axes.scatter(*points[drawn & (scored.labels == label)].T, marker=_MARKERS[i // 10], **style)
                for i, label in enumerate(labels)
            ]
            figure.legend(
                groups,
                [shortened(scored.classes[label]) for label in labels],
                title="true class",
                loc="outside right center",
                frameon=False,
                fontsize=10 if len(labels) <= 20 else 7,
                markerscale=(30 / style["s"]) ** 0.5,
            )
        save_figure(figure, path, _MARK)
