# TAO's VGG-16 U-Net on 78 photos of plants, at full size. It needs a GPU.
task: segment
data:
  train: data/images/train
  train_masks: data/masks/train
  val: data/images/val
  val_masks: data/masks/val
  classes: {Background: 0, Joint: 1, Robot: 2, End: 3, Stem: 4, Leaf: 5}
  image_size: [704, 1280]
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
model:
  name: tao_unet_vgg16
train:
  recipe: plain
  seed: 42
  epochs: 1100
  batch_size: 4
  optimizer: adam
  lr: 1e-4
  betas: [0.9, 0.999]
  weight_decay: 0
  l2: 2e-6
  clip: 0
  schedule: constant
  warmup: 0
  loss: ce
  flip: false
  zoom: [1, 1]
  brightness: 0
