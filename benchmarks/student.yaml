# Finishes a run of `small` (--model.init) at a larger size, under a teacher (--train.teacher).
preset: small
model:
  image_size: 80
train:
  epochs: 6
  lr: 4.0e-3
  teacher_weight: 0.8
