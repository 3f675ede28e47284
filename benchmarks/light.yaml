# `small` with a shorter, lighter AdamW recipe, for the measurements that take many runs.
preset: small
model:
  flip_average: false
augment:
  rotate: 10
  zoom: 0.1
  shift: 0.05
  erase: 0
train:
  epochs: 10
  optimizer: adamw
  lr: 5.0e-3
  warmup: 0.15
  weight_decay: 0.05
