_base_: ../_base_/kitti.yml
batch_size: 8
iters: 70000
train_dataset:
  transforms:
    - {type: LoadImage, reader: pillow, to_chw: False}
    - {type: Gt2SmokeTarget, mode: train, num_classes: 3, input_size: [1280, 384]}
    - {type: Normalize, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
val_dataset:
  transforms:
    - {type: LoadImage, reader: pillow, to_chw: False}
    - {type: Gt2SmokeTarget, mode: val, num_classes: 3, input_size: [1280, 384]}
optimizer: {_inherited_: False, type: Adam}
lr_scheduler: {type: MultiStepDecay, milestones: [36000, 55000], learning_rate: 1.25e-4}
model:
  type: SMOKE
  backbone: {type: DLA34, pretrained: dla34.pdparams}
  head: {type: SMOKEPredictor, num_classes: 3, reg_channels: [1, 2, 3, 2, 2], num_chanels: 256, norm_type: gn, in_channels: 64}
  depth_ref: [28.01, 16.32]
  dim_ref: [[3.88, 1.63, 1.53], [1.78, 1.70, 0.58], [0.88, 1.73, 0.67]]
  max_detection: 50
  pred_2d: True
