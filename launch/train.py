"""The same as `hla-vit train`."""

import sys

from hla_vit.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
