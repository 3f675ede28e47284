"""KDEF: `AF01HAHL.JPG` is the session, the person, the expression and the angle."""

from hla_vit.packing.readers.names import NamedFiles
from hla_vit.registry import register

_CODES = {
    "AF": "fear",
    "AN": "anger",
    "DI": "disgust",
    "HA": "happiness",
    "NE": "neutral",
    "SA": "sadness",
    "SU": "surprise",
}


@register("reader", "kdef")
class Kdef(NamedFiles):
    dataset = "kdef"
    # Sessions A and B show the same people.
    pattern = rf"[AB](?P<group>[FM]\d\d)(?P<label>{'|'.join(_CODES)})(S|[FH][LR])(?![a-z])"
    codes = _CODES
