"""A rank whose PReLUs have a rounded corner.

At the real corner, a last-bit difference between two runs now and then flips an activation's gradient,
and grows from there. Whether that happens within 20 steps depends on the CPU.
"""

import sys

from torch.nn import functional as F

from hla_vit.cli import main
from hla_vit.speed.prelu import VectorisedPReLU

if __name__ == "__main__":
    VectorisedPReLU.forward = lambda self, input: F.softplus(input, beta=4).lerp(
        input, self.weight[:, None, None]
    )
    main(["train", *sys.argv[1:]])
