# hla-vit train --plugin examples/plugin.py --config examples/plugin.yaml --out RUN
# This learns the demo's drawn faces. For real ones, add --data PACK --preset small.
model:
  streams:
    local: {}
    global: {}
    gem: {power: 3.0, weight: 0.2}
augment:
  extra:
    face_mask: {probability: 0.1}
train:
  loss: {name: center, pull: 0.1}
preset: demo
