# Settings that suit most small nets, such as your own.
# They stand in for quickstart's when the nets are not its own.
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
