# The paper's network for a fifth of the paper preset's epochs, with a linear schedule, soft
# targets, and the light augmentation that suits a short run.
# Its rate is assumed for this network: over the run it sums to about the paper preset's.
model:
  flip_average: true
augment:
  rotate: 10
  zoom: 0.1
  shift: 0.05
  erase: 0
train:
  epochs: 8
  lr: 3.0e-4
  schedule: linear
  warmup: 0.15
  weight_decay: 0.05
  label_smoothing: 0
  soft_labels: true
