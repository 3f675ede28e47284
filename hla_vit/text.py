"""Numbers as people read them, and users' text kept as text wherever it is shown."""

import re
import unicodedata
from typing import Any, NamedTuple

_HOST = r"([\w.-]+|\[[\w:.%]+\])(:\d+)?"
# pathlib turns https:// into https:/. A URL ends before a sentence's punctuation, or fsspec's next `::`.
_URL = re.compile(
    r"""(?P<scheme>(file|https?)?://|https?:/)(?P<rest>\S*?)(?=[.,:;'")]{0,3}\s|::\w+://|$)""", re.IGNORECASE
)
_PASSWORD_WITH_SPACES = re.compile(r"(?<=://)[\w.%+-]+:(?!\d+\b)[^\s/@]+( [^\s/@]+)+@(?=[^\s@]*(\s|$))")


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

    def public(match: re.Match[str]) -> str:
        if match["scheme"].lower() == "file://":
            return match[0]
        return match["scheme"] + split_url(match["scheme"], match["rest"]).place

    return _URL.sub(public, _PASSWORD_WITH_SPACES.sub("", text))


class UrlParts(NamedTuple):
    credentials: str
    place: str
    """The host and the path."""
    query: str
    """With its `?`, and any fragment."""


def split_url(scheme: str, rest: str) -> UrlParts:
    """Splits what follows the scheme. Passwords are often pasted unescaped, with `@`, `/`, `?` or `#`."""
    authority = re.split(r"[/?#]", rest)[0]
    is_host = not authority or re.fullmatch(_HOST, authority)
    # Elsewhere an @ belongs to the path, as in hf://datasets/OWNER/NAME@REVISION.
    token_with_slash = (
        scheme.lower().startswith("http")
        and not re.search(r"[.\[]|^localhost\b", authority)
        and re.match(r"[^?#@]*@[\w-]+[.:]", rest)
    )
    credentials = ""
    if "@" in rest and (not is_host or token_with_slash):
        # They end at the last @ that is not within a query's values.
        query = re.compile(r"[?#][^@=]*=").search(rest, rest.index("@"))
        end = rest.rindex("@", 0, query.start() if query else len(rest))
        credentials, rest = rest[:end], rest[end + 1 :]
    place = re.split(r"[?#]", rest)[0]
    return UrlParts(credentials, place, rest[len(place) :])
