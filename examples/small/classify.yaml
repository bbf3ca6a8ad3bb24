# A pretrained ResNet on drawings. In the project's folder, `stoker demo classify` writes them.
task: classify
data:
  train: ../../runs/demo/classify-data/train
  val: ../../runs/demo/classify-data/val
  image_size: 64
model:
  name: resnet18
train:
  epochs: 3
