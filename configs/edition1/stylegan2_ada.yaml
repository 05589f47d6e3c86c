# The recipe of version 0.1.0, which the runs that it began go on with.
model:
  name: stylegan2
  args: {width: 512, mapping_layers: 2, style_mixing: 0.9, deviation_group: 32}
loss:
  name: non_saturating
  regularizers:
    r1: {every: 16}
    path_length: {weight: 2, every: 4}
augment: {name: ada, target: 0.6, ramp_images: 500000}
optim:
  generator: {name: adam, lr: 2.5e-3, betas: [0.0, 0.99], eps: 1.0e-8}
  discriminator: {name: adam, lr: 2.5e-3, betas: [0.0, 0.99], eps: 1.0e-8}
schedule: {name: constant}
ema: {half_life_images: 500000, rampup: 0.05}
train:
  steps: 1562500
  batch_size: 64
  reuse_fakes: true
