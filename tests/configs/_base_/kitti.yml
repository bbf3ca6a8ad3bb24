train_dataset:
  type: KittiMonoDataset
  dataset_root: datasets/KITTI
  mode: train
  transforms: [{type: ReplacedByTheChild}]
val_dataset:
  type: KittiMonoDataset
  dataset_root: datasets/KITTI
  mode: val
optimizer: {type: Momentum, momentum: 0.9}
