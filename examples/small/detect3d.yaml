# 3D boxes in rendered scenes. In the project's folder, `stoker demo detect3d` writes them.
task: detect3d
data:
  train: ../../runs/demo/detect3d-data/ImageSets/train.txt
  val: ../../runs/demo/detect3d-data/ImageSets/val.txt
  image_size: [64, 192]
  min_iou: {Car: 0.5}
model:
  name: resnet18
train:
  epochs: 20
