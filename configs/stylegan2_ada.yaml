# High quality from a few thousand images, with styles to mix, on GPUs.
# StyleGAN2-ADA (Karras et al., arXiv:2006.06676): the CIFAR-10 configuration, 100 million images long, and below it
# those for 256, 512 and 1024 pixels, 25 million long.
# Departures, so that it suits any data: style mixing and path length are on at every size, the average ramps up at
# every size, and below 256 R1's gamma follows from the resolution and the batch. For the paper's CIFAR-10 settings, add
#   model.args.style_mixing=0 loss.regularizers.path_length=null loss.regularizers.r1.gamma=0.01
model:
  name: stylegan2
  args: {width: 512, mapping_layers: 2, style_mixing: 0.9, deviation_group: 32}
loss:
  name: non_saturating
  regularizers:
    r1: {every: 16}
    path_length: {weight: 2, every: 4, batch_shrink: 2}
augment: {name: ada, target: 0.6, ramp_images: 500000}
optim:
  generator: {name: adam, lr: 2.5e-3, betas: [0.0, 0.99], eps: 1.0e-8}
  discriminator: {name: adam, lr: 2.5e-3, betas: [0.0, 0.99], eps: 1.0e-8}
schedule: {name: constant}
ema: {half_life_images: 500000, rampup: 0.05}
train:
  steps: 1562500
  batch_size: 64

from_size:
  64:
    model.args.deviation_group: 8
    ema.half_life_images: 20000
    train.steps: 390625
    eval.features: auto
  256:
    model.args.mapping_layers: 8
    loss.regularizers.r1.gamma: 1
  512:
    model.args.taper_from: 64
    loss.regularizers.r1.gamma: 0.5
  1024:
    model.args.deviation_group: 4
    loss.regularizers.r1.gamma: 2
    optim: {generator: {lr: 2.0e-3}, discriminator: {lr: 2.0e-3}}
    ema.half_life_images: 10000
    train: {steps: 781250, batch_size: 32}
fine_tuning:
  augment.ramp_images: 100000
  ema.rampup: null
  ema.half_life_images: 20000 # Also at 32, where CIFAR-10's would hide all progress without its ramp-up.
  from_size:
    1024: {ema.half_life_images: 10000}
