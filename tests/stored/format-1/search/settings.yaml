preset: demo
model: {image_size: 16, reduction: 4, width: 8, heads: 2}
train: {max_steps: 100, batch_size: 7, precision: fp32, batch_norm: local, compile: false, keep_checkpoints: 1}
