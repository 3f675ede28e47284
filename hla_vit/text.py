"""Numbers as people read them, and users' text kept as text wherever it is shown."""

import re
import unicodedata
from typing import Any


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.2%}"


def with_interval(scores: dict[str, Any]) -> str:
    if not scores["count"]:
        return "n/a"
    low, high = scores["interval"]
    return f"{percent(scores['accuracy'])} (95% interval {100 * low:.1f} to {100 * high:.1f})"


def folded(text: str) -> str:
    """For comparing names across letter case, and across macOS's and others' ways of writing accents."""
    return unicodedata.normalize("NFKC", text).lower()


def spreadsheet_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in ("\t", "\r") else cell


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(
        letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text
    )


def without_secrets(text: str) -> str:
    """Each URL in `text` without its user, password, query and fragment, any of which may be a key."""
    text = re.sub(r"(?<=://)[^\s/]*@", "", text)
    return re.sub(r"""(://[^\s?#]*)[?#][^\s'"]*""", r"\1", text)
