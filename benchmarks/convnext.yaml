# Three stages of an ImageNet-22k ConvNeXt-T under the streams of `small`. It teaches student.yaml.
preset: small
model:
  backbone: convnext_tiny
  weights: timm/convnext_tiny.fb_in22k
  image_size: 80
augment:
  colour: 0.2
train:
  epochs: 6
  lr: 1.0e-3
  clip_norm: 1
eval:
  every: 392
