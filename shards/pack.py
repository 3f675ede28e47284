"""The same as `hla-vit pack`."""

import sys

from hla_vit.cli import main

if __name__ == "__main__":
    main(["pack", *sys.argv[1:]])
