# `small` with a shorter, lighter recipe, for the measurements that take many runs.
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
  weight_decay: 0.05
