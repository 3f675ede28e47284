# A whole DINOv2 ViT-S as the backbone: the most accurate preset that a CPU can train.
# It forgets what it knew at a higher rate, or without layer decay.
model:
  backbone: vit_small_patch14_dinov2
  weights: timm/vit_small_patch14_dinov2.lvd142m
  image_size: 112
  width: 128
  depth: 2
  heads: 4
  flip_average: true
augment:
  rotate: 12
  zoom: 0.15
  shift: 0.07
  erase: 0.25
train:
  epochs: 9
  batch_size: 32
  lr: 8.0e-5
  layer_decay: 0.8
  schedule: linear
  warmup: 0.05
  weight_decay: 0.05
  clip_norm: 1
  label_smoothing: 0
  soft_labels: true
