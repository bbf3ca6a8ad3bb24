# A U-Net on drawn scenes. In the project's folder, `stoker demo segment` writes them.
task: segment
data:
  train: ../../runs/demo/segment-data/train/images
  train_masks: ../../runs/demo/segment-data/train/masks
  val: ../../runs/demo/segment-data/val/images
  val_masks: ../../runs/demo/segment-data/val/masks
  classes: [ground, disc, square]
model:
  name: resnet18
train:
  epochs: 3
