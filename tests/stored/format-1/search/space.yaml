train.lr: {low: 1.0e-3, high: 1.0e-1, log: true}
model.depth: [1, 2]
