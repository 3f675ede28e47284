# Three stages of an ImageNet ResNet-18 and a 2x128 ViT: real results on a laptop.
model:
  backbone: resnet18
  weights: timm/resnet18.a1_in1k
  image_size: 64
  width: 128
  depth: 2
  heads: 4
augment:
  rotate: 10
  zoom: 0.1
  shift: 0.05
  erase: 0
train:
  epochs: 10
  lr: 5.0e-3
  schedule: linear
  warmup: 0.15
  weight_decay: 0.05
  label_smoothing: 0
  soft_labels: true
  checkpoint_minutes: 1
