"""JAFFE: `KA.HA1.29.tiff` is the person, the expression with its take, and a serial number."""

from hla_vit.packing.readers.names import NamedFiles
from hla_vit.registry import register

_CODES = {
    "AN": "anger",
    "DI": "disgust",
    "FE": "fear",
    "HA": "happiness",
    "NE": "neutral",
    "SA": "sadness",
    "SU": "surprise",
}


@register("reader", "jaffe")
class Jaffe(NamedFiles):
    dataset = "jaffe"
    pattern = rf"(?P<group>[A-Z]{{2}})[._-](?P<label>{'|'.join(_CODES)})\d[._-]\d+"
    codes = _CODES
