"""A label is a name. Numbers become names here, and only where something fixes their order."""

import re
from collections.abc import Iterable, Mapping

from hla_vit.errors import UserError, some
from hla_vit.text import folded

EXPRESSIONS = ("neutral", "happiness", "sadness", "surprise", "fear", "disgust", "anger", "contempt")
_SPELLINGS = {
    spelling: name
    for name, spellings in {
        "neutral": "neutrality",
        "happiness": "happy hapiness joy",
        "sadness": "sad",
        "surprise": "surprised suprise suprised",
        "fear": "fearful afraid",
        "disgust": "disgusted",
        "anger": "angry",
        "contempt": "contemptuous",
    }.items()
    for spelling in (name, *spellings.split())
}
_COMPOUND = (
    "happily surprised",
    "happily disgusted",
    "sadly fearful",
    "sadly angry",
    "sadly surprised",
    "sadly disgusted",
    "fearfully angry",
    "fearfully surprised",
    "angrily surprised",
    "angrily disgusted",
    "disgustedly surprised",
)
ORDERS = {
    "affectnet": dict(enumerate((*EXPRESSIONS, "none", "uncertain", "no face"))),
    "rafdb": dict(enumerate(("surprise", "fear", "disgust", "happiness", "sadness", "anger", "neutral"), 1)),
    "ferplus": dict(
        enumerate(("neutral", "happiness", "surprise", "sadness", "anger", "disgust", "fear", "contempt"))
    ),
    "fer2013": dict(enumerate(("anger", "disgust", "fear", "happiness", "sadness", "surprise", "neutral"))),
    "ck+": dict(enumerate("neutral anger contempt disgust fear happiness sadness surprise".split())),
    "rafdb-compound": dict(enumerate(_COMPOUND, 1)),
}
ORDERS["expw"] = ORDERS["fer2013"]

SPLITS = ("train", "val", "test")


def number(label: str) -> int | None:
    match = re.fullmatch(r"(-?\d{1,9})([.,]0+)?", label.strip())
    return int(match[1]) if match else None


def canonical(label: str) -> str:
    """`Happy` and `3_happy` are `happiness`; a name of the user's own is kept, in lower case."""
    if (value := number(label)) is not None:
        return str(value)
    text = "".join(filter(str.isprintable, " ".join(folded(label).split())))
    if (spaced := re.sub(r"[_-]", " ", text)) in _COMPOUND:
        return spaced
    return _SPELLINGS.get(re.sub(r"^[\W\d_]+|[\W_]+$", "", text), text)


def words(text: str) -> list[str]:
    """The runs of letters in a name, in lower case: `trainSet_v2` has train, set and v."""
    return re.findall(r"[^\W\d_]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))


def expression_in(text: str) -> str | None:
    """The one expression that a longer name mentions, as `votes_happy` does."""
    found = {_SPELLINGS[word] for word in words(text) if word in _SPELLINGS}
    return found.pop() if len(found) == 1 else None


def in_class_order(names: Iterable[str]) -> list[str]:
    present = set(names)
    return [name for name in EXPRESSIONS if name in present] + sorted(present - set(EXPRESSIONS))


def parse_order(text: str) -> dict[int, str]:
    """The value of --labels: a dataset's name, `a,b,c` counted from 0, or `1=a,2=b`."""
    for name, known in ORDERS.items():
        if re.sub(r"[-_ ]", "", text.lower()) == name.replace("-", ""):
            return known
    entries = [entry.rpartition("=") for entry in text.split(",")]
    numbers = [number(key) if equals else index for index, (key, equals, _) in enumerate(entries)]
    order = {
        key: canonical(name) for key, (_, _, name) in zip(numbers, entries, strict=True) if key is not None
    }
    mixed = len({equals for _, equals, _ in entries}) > 1
    if len(order) < max(2, len(entries)) or mixed or not all(order.values()):
        raise UserError(
            f"--labels '{text}' is not understood. Give one of {', '.join(ORDERS)}, names in order from 0 "
            "(neutral,happy,sad), or numbered names (1=neutral,2=happy)."
        )
    return order


def names_for(labels: Iterable[str], order: Mapping[int, str] | None) -> dict[str, str]:
    """Maps each distinct label, as written, to its class name."""
    names = {}
    for label in sorted(distinct := set(labels)):
        value = number(label)
        if value is None:
            names[label] = canonical(label)
        elif order is None:
            raise UserError(
                f"The labels are bare numbers ({some(sorted(distinct), 12)}), and datasets order their "
                f"classes differently. Say what they mean with --labels: one of {', '.join(ORDERS)}, or "
                "your own (--labels 0=neutral,1=happy,...)."
            )
        elif value not in order:
            raise UserError(
                f"Label {value} has no name: the known numbers are {min(order)} to {max(order)}. "
                f"Number the names as the data does, such as --labels 1=neutral,...,{value}=NAME."
            )
        else:
            names[label] = canonical(order[value])
    return names
