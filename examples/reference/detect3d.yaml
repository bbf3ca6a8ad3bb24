# Paddle3D's SMOKE on KITTI, which ran on 4 GPUs at 8 frames each. docs/detect3d.md has a stronger recipe.
task: detect3d
data:
  root: datasets/KITTI
  train: datasets/KITTI/ImageSets/train.txt
  val: datasets/KITTI/ImageSets/val.txt
  classes: [Car, Cyclist, Pedestrian]
  image_size: [384, 1280]
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model:
  name: smoke_dla34
  pretrained: true
  max_objects: 50
  depth_prior: [28.01, 16.32]
  size_priors: {Car: [1.63, 1.53, 3.88], Cyclist: [1.7, 0.58, 1.78], Pedestrian: [1.73, 0.67, 0.88]}
train:
  recipe: plain
  steps: 70000
  batch_size: 32
  optimizer: adam
  lr: 1.25e-4
  betas: [0.9, 0.999]
  weight_decay: 0
  clip: 0
  schedule: step
  decay_steps: [36000, 55000]
  warmup: 0
  reframe: 0.3
