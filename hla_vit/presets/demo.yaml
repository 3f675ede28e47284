# A tiny network that learns the drawn faces in about a minute.
model:
  backbone: ir-tiny
  weights: none
  image_size: 48
  reduction: 4
  width: 64
  depth: 2
  heads: 2
  drop_path: 0.05
augment:
  shift: 0.03
  erase: 0.1
train:
  epochs: 5
  batch_size: 64
  lr: 4.0e-3
  schedule: linear
  warmup: 0.15
  weight_decay: 0.05
  checkpoint_every: 100
