"""Follows faces from frame to frame by their place, size and motion. It does not recognise people."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MEMORY_S = 1.0
_FURTHEST = 1.0  # In face heights. Growing or shrinking to twice or half the size counts as much.
_NO_MATCH = 1e6


@dataclass
class _Track:
    number: int
    centre: np.ndarray
    height: float
    time: float
    velocity: np.ndarray

    def distance(self, centre: np.ndarray, height: float, time: float) -> float:
        expected = self.centre + self.velocity * (time - self.time)
        # A face may have stopped, so going on as before is only the likelier of two guesses.
        moved = min(np.linalg.norm(centre - expected), np.linalg.norm(centre - self.centre) + self.height / 4)
        return float(np.hypot(moved / max(height, self.height), np.log2(height / self.height)))


class Tracker:
    """For one video. Tracks are numbered from 0 as they appear."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._count, self._previous_time = 0, 0.0

    def follow(self, time: float, boxes: Sequence[Sequence[int]]) -> list[int]:
        """The track of each of a frame's boxes, which are left, top, width and height."""
        from scipy.optimize import linear_sum_assignment

        oldest, self._previous_time = min(time - _MEMORY_S, self._previous_time), time
        tracks = self._tracks = [track for track in self._tracks if track.time >= oldest]
        faces = [(np.array([x + w / 2, y + h / 2]), max(1, h)) for x, y, w, h in boxes]
        costs = np.array([[track.distance(*face, time) for track in tracks] for face in faces])
        costs = np.where(costs <= _FURTHEST, costs, _NO_MATCH).reshape(len(faces), len(tracks))
        pairs = zip(*linear_sum_assignment(costs), strict=True)
        matches = {face: tracks[track] for face, track in pairs if costs[face, track] < _NO_MATCH}
        for face, (centre, height) in enumerate(faces):
            if track := matches.get(face):
                # Half of each new measurement, which steadies the detector's jitter.
                velocity = (centre - track.centre) / max(1e-3, time - track.time)
                track.velocity = (track.velocity + velocity) / 2
                track.centre, track.height, track.time = centre, height, time
            else:
                matches[face] = _Track(self._count, centre, height, time, np.zeros(2))
                tracks.append(matches[face])
                self._count += 1
        return [matches[face].number for face in range(len(faces))]
