# The paper's network for a fifth of the paper preset's epochs, with the recipe of `small`.
# Its rate is assumed, not tuned: over the run it sums to 0.7 of the paper's.
model:
  flip_average: true
augment:
  rotate: 10
  zoom: 0.1
  shift: 0.05
  erase: 0
train:
  epochs: 8
  lr: 2.0e-4
  schedule: linear
  warmup: 0.15
  weight_decay: 0.05
  label_smoothing: 0
  soft_labels: true
