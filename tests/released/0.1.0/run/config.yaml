# The resolved configuration of this run. Pass this file to --config to repeat it.
run:
  dir: run
  seed: 0
  init_from: null
  freeze_d_layers: 0
  trust_code: false
data:
  source: prepared
  resolution: 16
  channels: 1
  conditional: true
  fit: crop
  flip: false
  cache: true
  cache_dir: null
  args: {}
model:
  name: stylegan2
  args:
    width: 2
    mapping_layers: 2
    style_mixing: 0.9
    deviation_group: 32
    latent_dim: 4
loss:
  name: non_saturating
  regularizers:
    r1:
      name: r1
      every: 3
    path_length:
      name: path_length
      every: 2
      weight: 2
augment:
  name: ada
  target: 0.6
  ramp_images: 500000
  probability: 0.5
ema:
  half_life_images: 500000.0
  final_half_life_images: null
  rampup: 0.05
optim:
  generator:
    name: adam
    lr: 0.0025
    final_beta2: null
    betas:
    - 0.0
    - 0.99
    eps: 1.0e-08
  discriminator:
    name: adam
    lr: 0.0025
    final_beta2: null
    betas:
    - 0.0
    - 0.99
    eps: 1.0e-08
schedule:
  name: constant
  warmup_steps: 0
train:
  steps: 3
  batch_size: 4
  micro_batch_size: null
  d_steps: 1
  reuse_fakes: true
  burn_in: 1.0
  precision: fp64
  device: cpu
  threads: 1
  channels_last: true
  tf32: true
  deterministic: false
  compile: false
  sync_batchnorm: false
  timeout_seconds: 300.0
  max_skipped_steps: 20
  profile: false
strategy:
  name: ddp
checkpoint:
  every: 1000
  keep: 1
log:
  every: 2
  sample_every: 500
eval:
  every: 2
  features: pixels
  weights: null
  samples: 8
  batch_size: 64
  metric: null
  patience: null
