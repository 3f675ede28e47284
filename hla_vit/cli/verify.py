from collections.abc import Sequence
from pathlib import Path

from hla_vit.cli.arguments import Parser


def run(arguments: Sequence[str]) -> None:
    parser = Parser("verify")
    parser.add_argument("pack", help="a pack's folder or URL")
    location = parser.parse_args(arguments).pack

    from hla_vit.data.cache import open_pack
    from hla_vit.data.index import Pack
    from hla_vit.report import console

    pack = open_pack(location) if "://" in location else Pack(Path(location))
    pack.verify()
    console.show_pack(pack)
    console.say(
        f"All {len(pack.shard_paths):,} shards and the index are intact. Fingerprint: {pack.fingerprint}"
    )
