# Three stages of an ImageNet ResNet-18 and a 2x128 ViT: real results on a laptop.
model:
  backbone: resnet18
  weights: timm/resnet18.a1_in1k
  image_size: 64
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
  epochs: 16
  optimizer: muon
  lr: 8.0e-3
  schedule: linear
  warmup: 0.05
  weight_decay: 0.1
  label_smoothing: 0
  soft_labels: true
  checkpoint_minutes: 1
