# The paper's stated settings are the defaults in hla_vit/config/settings.py.
preset: paper
