"""The same as `hla-vit search`."""

import sys

from hla_vit.cli import main

if __name__ == "__main__":
    main(["search", *sys.argv[1:]])
