"""Makes packs: reads a dataset in any layout, carves its splits and writes its shards."""
