# Whisper large-v2 on Czech, as Trainer with DeepSpeed ran it on one GPU.
# Where the Hub has Common Voice only as a script, download it, and give its TSV files as train and val.
task: transcribe
data:
  train: {hub: mozilla-foundation/common_voice_11_0, config: cs, split: train+validation}
  val: {hub: mozilla-foundation/common_voice_11_0, config: cs, split: test}
  text_column: sentence
  language: czech
  skip_bad: true
model:
  name: openai/whisper-large-v2
train:
  recipe: plain
  seed: 42
  steps: 5000
  batch_size: 64
  eval_every: 1000
  lr: 1e-5
  betas: [0.9, 0.999]
  weight_decay: 0
  schedule: linear
  warmup: 500
  warmup_shape: log
