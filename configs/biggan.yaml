# Images of many labelled classes, from a large data set, on GPUs.
# BigGAN (Brock et al., arXiv:1809.11096), with the CIFAR-10 settings that its PyTorch ports use.
# Departures: the shared embedding, hierarchical latents, attention and orthogonal initialisation are the ImageNet
# model's, which those settings leave out. The batch, which varies among the ports, is 64.
data:
  conditional: true
model:
  name: biggan
  args: {width: 64}
loss: {name: hinge}
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.999]}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.999]}
schedule: {name: constant}
ema: {half_life_images: 443600, rampup: 0.05} # A decay of 0.9999 a step, ramped up rather than started late.
train:
  steps: 100000
  batch_size: 64
  d_steps: 4

from_size:
  64: {eval.features: auto}
