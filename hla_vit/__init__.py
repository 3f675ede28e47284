"""Distributed training of HLA-ViT for facial expression recognition."""

__version__ = "0.1.0"
