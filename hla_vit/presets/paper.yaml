# The paper's stated settings are the defaults in hla_vit/config.py.
preset: paper
