# Turning one kind of image into another, from aligned pairs.
# pix2pix (Isola et al., arXiv:1611.07004): 200 epochs of 400 pairs. Give data.inputs or data.side_by_side.
# Departure: G has no dropout at test time. Its instance norm is what the paper's batch norm over one image amounts to.
# For pix2pixHD's discriminator, add
#   model.args.scales=2 loss.name=least_squares loss.regularizers.feature_matching.weight=10
task: {name: translate, l1: 100}
data: {resolution: 256, jitter: 1.117, flip: true}
model:
  name: pix2pix
  args: {width: 64, norm: instance}
loss: {name: non_saturating}
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.5, 0.999]}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.5, 0.999]}
schedule: {name: linear, hold: 0.5}
ema: {half_life_images: 0}
train: {steps: 80000, batch_size: 1, reuse_fakes: true}
