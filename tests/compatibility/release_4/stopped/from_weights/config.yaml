run:
  dir: /tmp/release_4/stopped/from_weights
  accept_changes: false
data:
  name: folder
  path: /tmp/release_4/images/train
  val_path: /tmp/release_4/images/val
  size: 16
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  workers: null
  max_bad_fraction: 0.01
  cache_mb: 1024
  cache_index: true
  root: null
  labels: null
  val_labels: null
  label_column: null
  encoding: null
  dataset: null
  split: null
  val_split: null
  download: false
  fraction: 1.0
  fraction_seed: 0
  masks: null
  val_masks: null
  mask_classes: null
  require_masks: true
  channels: rgb
  rgb_bands: null
  band_count: null
  low: null
  high: null
  estimate_normalization: true
  scaling: dataset
  nodata: null
  window: null
  region: null
views:
  global_count: 2
  global_scale:
  - 0.3
  - 1.0
  stages: null
  local_count: 0
  local_size: null
  local_scale:
  - 0.05
  - 0.14
  ratio:
  - 0.75
  - 1.3333333333333333
  flip_p: 0.5
  jitter_p: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
  grayscale_p: 0.2
  blur_p:
  - 0.0
  blur_sigma:
  - 0.1
  - 2.0
  solarize_p:
  - 0.0
  vertical_flip_p: 0.0
  quarter_turn_p: 0.0
  channel_jitter: 0.1
  channel_drop_p: 0.1
model:
  name: convnet
  weights: /tmp/release_4/exports/backbone.safetensors
  in_channels: 3
  rgb_channels: null
  width: 4
loss:
  name: simclr
  hidden_dim: 16
  output_dim: 8
  batch_norm: true
  temperature: 0.2
  projector: true
optim:
  name: adamw
  lr: 0.0003535533905932738
  base_lr: 0.002
  lr_scaling: sqrt
  warmup_fraction: 0.1
  final_lr_fraction: 0.0
  weight_decay: 0.0
  final_weight_decay: null
  layer_decay: 1.0
  patch_lr_factor: 1.0
  bias_lr_factor: 1.0
  constant_lr: []
  clip_norm: null
  momentum: 0.9
  trust: 0.001
  trust_clip: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
adapt:
  name: full
  blocks: null
  first_layer: null
  first_layer_lr_factor: null
  rank: 8
  alpha: 16.0
  head_warmup_fraction: 0.1
  head_lr_factor: 1.4
  anchor: 1.0
  anchor_feature_weight: 0.1
  update_batch_norm: true
  least_steps: null
  most_steps: null
teacher:
  weights: null
  model: null
  size: null
  mean: null
  std: null
  cache_views: 0
  cache_dir: null
train:
  batch_size: 8
  micro_batch_size: null
  epochs: 100
  steps: 6
  stop_at: null
  precision: fp64
  compile: false
  activation_checkpointing: false
  deterministic: false
  profile: 0
  log_every: 1
eval:
  every_steps: null
  batch_size: 256
  bank_size: 50000
  k: 20
  temperature: 0.07
  mask_images: 256
  patch_bank_size: 50000
  ignore_index: 255
monitor:
  health: true
  projector: true
  neighbours: true
  patches: true
  images: 1024
  probe: true
  knn_images: 4096
  worse: warn
  alarm: warn
  alarm_every: 20
  hyperparameters: true
  mlflow: null
  wandb: null
checkpoint:
  every_steps: null
  every_minutes: 10.0
  keep: 2
  best: auto
distributed:
  name: ddp
  nproc: null
  nnodes: null
  device: auto
  timeout_s: 900.0
  max_restarts: 0
  sync_batchnorm: true
  reduce_buffer_size: 8388608
  gradient_as_bucket_view: true
  static_graph: false
  find_unused_parameters: false
  reshard_after_forward: true
  cpu_offload: false
  shard_ranks: null
seed: 0
