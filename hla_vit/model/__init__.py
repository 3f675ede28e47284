"""The network, its pretrained backbones and its saved form."""
