"""Finds copies of a picture, also those that were resized, recompressed, brightened or slightly shifted.

Two images are near copies when the gradients of their small grey thumbnails point the same way and their
colours agree. Candidate pairs come from locality-sensitive hashing, so the time grows with the number of
images and not with its square.
"""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

SIDE, _COLOUR_SIDE = 24, 4
LOOKS = np.dtype([("grey", np.uint8, (SIDE, SIDE)), ("colours", np.uint8, (_COLOUR_SIDE**2, 3))])

# In FERPlus, different photos begin to pair up below 0.75. Different people in CK+ reach 0.81.
MIN_COSINE = 0.8
# Colours that differ by more than the first gap need a higher cosine, and the second is the limit.
_SMALL_TINT_GAP, _MAX_TINT_GAP, _TINTED_COSINE = 7, 12, 0.9
# Drawings and studio shots may all resemble each other. Such look-alikes must agree far more closely.
_LOOK_ALIKE, _LOOK_ALIKE_COSINE, _LONGEST_CHAIN = 0.6, 0.97, 16
_LOOK_ALIKE_GREY_GAP, _LOOK_ALIKE_COLOUR_GAP = 4, 8
_NEIGHBOURS = 16  # Those that an image is compared with, where most of its bucket is like it.
_FLAT = 8  # The length of the gradients of an image that shows nothing.
_ALL_PAIRS_UP_TO, _ROUNDS, _BUCKET, _LARGEST_BUCKET, _BATCH = 2048, 12, 128, 512, 4096


def looks_of(grey: Image.Image, image: Image.Image) -> bytes:
    """A record of `LOOKS`, from a face in grey and the same face at any size."""
    thumbnail = grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
    colours = image.resize((_COLOUR_SIDE, _COLOUR_SIDE), Image.Resampling.BOX, reducing_gap=1)
    return thumbnail.tobytes() + colours.convert("RGB").tobytes()


def linked(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each of `count` items, equal for those that the pairs join, however indirectly."""
    if np.array_equal(first, second):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1]


def first_equal(values: np.ndarray) -> np.ndarray:
    """For each value, the position at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def find_copies(pictures: np.ndarray, looks: np.ndarray, min_cosine: float = MIN_COSINE) -> np.ndarray:
    """A number for each image, shared by its exact and near copies. `pictures` are hashes of the pixels."""
    count, exact = len(pictures), first_equal(pictures)
    sketches, look_alike = _sketches(looks["grey"])

    def are_near(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        near = np.zeros(len(first), bool)
        for start in range(0, len(first), _BATCH):
            one, other = first[start : start + _BATCH], second[start : start + _BATCH]
            alike = look_alike[one] & look_alike[other]
            near[start : start + _BATCH] = _are_near(looks[one], looks[other], alike, min_cosine)
        return near

    rows, clusters = np.flatnonzero((exact == np.arange(count)) & sketches.any(1)), exact
    for pairs in _candidate_pairs(sketches, rows):
        pairs = pairs[:, clusters[pairs[0]] != clusters[pairs[1]]]
        first, second = clusters[pairs[:, are_near(*pairs)]]
        clusters = linked(count, first, second)[clusters]
    # A long chain of look-alikes, each far from the first, is a style of drawing and not one picture.
    alike = rows[look_alike[rows]]
    strays = alike[~are_near(alike, first_equal(clusters)[alike])]
    is_chain = np.bincount(clusters[strays], minlength=count) > _LONGEST_CHAIN
    return np.where(is_chain[clusters], count + exact, clusters)


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Of length 1, or 0 for a flat image."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors / np.where(lengths > _FLAT, lengths, np.inf)


def _gradients(thumbnails: np.ndarray) -> np.ndarray:
    """The thumbnails in a basis in which their dot product is that of their gradients, coarsest terms first.

    That basis is the cosine transform's, with each term weighted by its frequency.
    """
    steps = np.arange(SIDE, dtype=np.float32)
    transform = np.cos(np.pi * np.outer(steps, steps + 0.5) / SIDE)
    transform /= np.linalg.norm(transform, axis=1, keepdims=True)
    squares = 2 - 2 * np.cos(np.pi * steps / SIDE)
    weights = np.sqrt(np.add.outer(squares, squares)).ravel()
    terms = (transform @ thumbnails.astype(np.float32) @ transform.T).reshape(len(thumbnails), SIDE**2)
    return (terms * weights).take(np.argsort(weights, kind="stable"), 1)


def _sketches(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A short vector for each image, and whether the image resembles most of the others."""
    band = slice(16, 112)  # Coarser terms are common to all faces, and finer ones are upset by a shift.
    sketches = np.empty((len(thumbnails), band.stop - band.start), np.float32)
    look_alike = np.empty(len(thumbnails), bool)
    others = _unit(_gradients(thumbnails[np.random.RandomState(0).permutation(len(thumbnails))[:32]]))
    for start in range(0, len(thumbnails), _BATCH):
        gradients = _gradients(thumbnails[start : start + _BATCH])
        sketches[start : start + _BATCH] = _unit(gradients[:, band])
        # A light face on a dark ground resembles a dark one on a light ground.
        resembled = np.abs(_unit(gradients) @ others.T) > _LOOK_ALIKE
        look_alike[start : start + _BATCH] = resembled.mean(1) > 0.5
    return sketches, look_alike


def _buckets(sketches: np.ndarray, rows: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Cross-polytope hashing: rows share a bucket if they lie nearest to the same two random directions."""
    count = math.ceil(math.sqrt(len(rows) / _BUCKET) / 2)
    random, centre = np.random.RandomState(seed), sketches[:: 1 + len(sketches) // _BATCH].mean(0)
    keys = np.zeros(len(sketches), np.int64)
    for _ in range(2):
        directions = np.linalg.qr(random.randn(sketches.shape[1], count))[0].astype(np.float32)
        directions = np.hstack([directions, -directions])
        along = sketches @ directions
        along -= centre @ directions
        keys = keys * directions.shape[1] + along.argmax(1)
    ordered = rows[np.lexsort((along[rows, 0], keys[rows]))]
    for bucket in np.split(ordered, np.flatnonzero(np.diff(keys[ordered])) + 1):
        for start in range(0, len(bucket), _LARGEST_BUCKET):
            yield bucket[start : start + _LARGEST_BUCKET]


def _candidate_pairs(sketches: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Batches, as (2, pair), of rows with similar sketches."""
    few = len(rows) <= _ALL_PAIRS_UP_TO
    for seed in range(1 if few else _ROUNDS):
        pairs, pending = [], 0
        for bucket in [rows] if few else _buckets(sketches, rows, seed):
            vectors = sketches[bucket]
            similar = vectors @ vectors.T > MIN_COSINE
            if np.count_nonzero(similar) == len(bucket):  # Each is only like itself.
                continue
            if not few and np.count_nonzero(similar) > 2 * _NEIGHBOURS * len(bucket):
                similar = np.tril(similar, _NEIGHBOURS)  # A bucket is sorted, so the closest lie together.
            found = np.array(np.divmod(np.flatnonzero(similar), len(bucket)))
            pairs.append(bucket[found[:, found[0] < found[1]]])
            pending += pairs[-1].shape[1]
            if pending > 100 * _BATCH:
                yield np.hstack(pairs)
                pairs, pending = [], 0
        if pending:
            yield np.hstack(pairs)


def _are_near(
    first: np.ndarray, second: np.ndarray, look_alikes: np.ndarray, min_cosine: float
) -> np.ndarray:
    """For pairs of `LOOKS`."""

    def size(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(values).mean((1, 2)))

    colours = [looks["colours"].astype(np.float32) for looks in (first, second)]
    tints = [each - each.mean(2, keepdims=True) for each in colours]
    either_grey = np.minimum(size(tints[0]), size(tints[1])) < 1
    tint_gap = np.where(either_grey, 0, size(tints[0] - tints[1]))
    near = np.where(
        look_alikes,
        size(colours[0] - colours[1]) <= np.where(either_grey, _LOOK_ALIKE_GREY_GAP, _LOOK_ALIKE_COLOUR_GAP),
        tint_gap <= _MAX_TINT_GAP,
    )
    gradients = [_unit(_gradients(looks["grey"][near])) for looks in (first, second)]
    least = np.select([look_alikes, tint_gap > _SMALL_TINT_GAP], [_LOOK_ALIKE_COSINE, _TINTED_COSINE], 0)
    near[near] = np.einsum("ij,ij->i", *gradients) >= np.maximum(least[near], min_cosine)
    return near
