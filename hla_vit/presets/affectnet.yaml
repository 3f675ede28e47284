# The paper's network and optimizer for AffectNet, whose epoch is 23 times RAF-DB's.
train:
  epochs: 10
  balance: true
eval:
  every: 500
  select: mean_class_accuracy
