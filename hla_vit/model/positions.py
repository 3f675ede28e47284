"""Position embeddings for another image size. Each position keeps its place in the picture."""

from torch import Tensor

from hla_vit.model.pretrained import Weights

_EMBEDDINGS = ("backbone.body.pos_embed", "global_stream.encoder.position")


def resample(embedding: Tensor, side: int, extra_tokens: int) -> Tensor:
    """To a square of `side` positions. The extra tokens, such as a class token, come first and stay."""
    from timm.layers import resample_abs_pos_embed

    rows = embedding.reshape(1, *embedding.shape[-2:])
    resampled = resample_abs_pos_embed(rows, [side, side], num_prefix_tokens=extra_tokens)
    return resampled.reshape(*embedding.shape[:-2], *resampled.shape[1:])


def resampled(weights: Weights, old_side: int, side: int) -> Weights:
    """A whole network's weights, for a map with another side."""
    return weights | {
        key: resample(weights[key], side, weights[key].shape[-2] - old_side**2)
        for key in _EMBEDDINGS
        if key in weights
    }
