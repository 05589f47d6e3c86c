# StyleGAN2-ADA (Karras et al., arXiv:2006.06676): the CIFAR-10 configuration, 100 million images long.
# It does without style mixing and path length. For larger images the paper has both, and so should you:
#   model.args.style_mixing=0.9 loss.regularizers.path_length.weight=2 loss.regularizers.path_length.every=4
#   loss.regularizers.r1.gamma=null (which derives gamma from the resolution and the batch)
model:
  name: stylegan2
  args: {width: 512, mapping_layers: 2, style_mixing: 0.0, deviation_group: 32}
loss:
  name: non_saturating
  regularizers:
    r1: {gamma: 0.01, every: 16}
augment: {name: ada, target: 0.6, ramp_images: 500000}
optim:
  generator: {name: adam, lr: 2.5e-3, betas: [0.0, 0.99], eps: 1.0e-8}
  discriminator: {name: adam, lr: 2.5e-3, betas: [0.0, 0.99], eps: 1.0e-8}
schedule: {name: constant}
ema: {half_life_images: 500000, rampup: 0.05}
train:
  steps: 1562500
  batch_size: 64
  reuse_fakes: true # The paper draws fresh latents for G's update.
