# Whisper learns the names of notes. In the project's folder, `stoker demo transcribe` writes the tunes.
task: transcribe
data:
  train: ../../runs/demo/transcribe-data/train
  val: ../../runs/demo/transcribe-data/val
  language: en
  limit: 32
model:
  name: openai/whisper-tiny
train:
  epochs: 2
