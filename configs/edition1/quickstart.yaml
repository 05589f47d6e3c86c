# The recipe of version 0.1.0, which the runs that it began go on with. It also stands in for today's with other nets.
data:
  resolution: 32
model:
  name: dcgan
  args: {width: 32}
optim:
  generator: {name: adam, lr: 1.0e-3, betas: [0.5, 0.99]}
  discriminator: {name: adam, lr: 1.0e-3, betas: [0.5, 0.99]}
train:
  steps: 2500
  batch_size: 64
log:
  every: 100
eval:
  every: 500
