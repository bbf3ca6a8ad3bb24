# A LoRA that reads numbers out. In the project's folder, `stoker demo chat` writes the rows.
task: chat
data:
  train: ../../runs/demo/chat-data/train.jsonl
  val: ../../runs/demo/chat-data/val.jsonl
  limit: 64
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
train:
  epochs: 1
