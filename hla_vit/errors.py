"""Failures that the user can fix."""

from collections.abc import Iterable
from itertools import islice


class UserError(Exception):
    """Names a cause and its remedy. The command line prints it without a traceback."""


class Diverged(UserError):
    """Training keeps producing values that are not finite."""


class LostRank(UserError):
    """The ranks lost touch with each other. Running again may well succeed."""


class OutOfMemory(UserError):
    """A pass does not fit the device."""


class UnusableGpu(UserError):
    """This node has a GPU that torch cannot use."""


def some(items: Iterable[object], limit: int = 3) -> str:
    """The first few items, for a message."""
    shown = [str(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
