# Firefly's QLoRA of a 7B model on multiple-choice reading questions, which ran on 2 GPUs.
task: chat
data:
  train: data/ncr_train.jsonl
  template: firefly
  max_length: 1400
model:
  name: neukg/TechGPT-7B
  quantize: nf4
  lora: {rank: 128, alpha: 64, dropout: 0.05}
train:
  recipe: plain
  seed: 318
  epochs: 3
  batch_size: 40
  optimizer: paged_adamw
  lr: 1e-4
  betas: [0.9, 0.999]
  weight_decay: 0
  clip: 0.3
  schedule: constant
  warmup: 0.1
