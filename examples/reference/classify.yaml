# The FSDP scripts' ViT of 152M parameters, from scratch on bean leaves, which ran on 4 GPUs at 68 images each.
# Unlike them, stoker reshuffles each epoch, counts each validation image once, and saves the best model.
# It keeps an image's shape when it resizes, and does not decay biases and norms.
task: classify
data:
  train: beans/train
  val: beans/validation
  test: beans/test
  image_size: 224
  val_crop: 0.875
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model:
  name: vit_relpos_152m
  pretrained: false
train:
  recipe: plain
  seed: 2022
  epochs: 300
  batch_size: 272
  lr: 8e-4
  weight_decay: 0.002
  clip: 0
  schedule: constant
  warmup: 0
  crop_area: 0.08
