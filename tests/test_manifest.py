"""An edited manifest is noticed, and hashes outlast a repack."""

import json
import shutil

import numpy as np
import pytest

from hla_vit.data.index import Pack
from tests.helpers import ROOT, cli, refusal

FORMAT_1 = ROOT / "tests/stored/format-1/pack"
EDITS = {
    "size": lambda manifest: manifest["pixels"].update(size=8),
    "grey": lambda manifest: manifest["pixels"].update(grey=True),
    "order": lambda manifest: manifest["classes"].reverse(),
    "name": lambda manifest: manifest["classes"].append("pain"),
    "count": lambda manifest: manifest["counts"]["val"].update(anger=9),
    "copies": lambda manifest: manifest["copies_of_train"].update(val=3),
    "balance": lambda manifest: manifest.update(balance=True),
    "votes": lambda manifest: manifest.update(vote_columns=["anger"]),
    "shard": lambda manifest: manifest["shards"].pop(),
    "shard's key": lambda manifest: manifest["shards"][0].pop("bytes"),
    "framing": lambda manifest: manifest["framing"].update(face_height=0.5),
}


def edited(pack, folder, edit):
    shutil.copytree(pack, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed_in_both_formats(data, tmp_path, edit):
    for name, pack in ("new", data), ("old", FORMAT_1):
        assert "altered" in refusal("verify", edited(pack, tmp_path / name, EDITS[edit]))


def test_any_missing_key_is_noticed(data, tmp_path):
    for name, pack in ("new", data), ("old", FORMAT_1):
        for key in Pack(pack).manifest:
            folder = edited(pack, tmp_path / f"{name}-{key}", lambda manifest, key=key: manifest.pop(key))
            assert "altered" in refusal("verify", folder)


def test_a_new_pack_cannot_pass_as_format_1(data, tmp_path):
    def downgrade(manifest):
        manifest.update(format=1, dataset="rafdb")
        del manifest["sha256"]

    assert "altered" in refusal("verify", edited(data, tmp_path / "pack", downgrade))


def test_the_hash_of_the_original_is_the_same_at_any_size(faces, data, tmp_path):
    cli("pack", faces, tmp_path / "small", "--size", 20)
    large, small = (Pack(folder).split("train").hashes for folder in (data, tmp_path / "small"))
    assert np.array_equal(large["original"], small["original"]) and len(set(large["original"])) == 84
    assert not set(large["picture"]) & set(small["picture"])
    assert list(Pack(FORMAT_1).split("train").hashes) == ["picture"]
