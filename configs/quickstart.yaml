# A first run, and the default: small images in minutes on two CPU cores.
data:
  resolution: 32
model:
  name: infogan
  args: {width: 32}
augment:  # Or D wins on specks that the eye cannot see.
  name: noise
optim:  # Without the decay, the weights grow until G's jitter shows in its images, and D wins.
  generator: {name: adamw, lr: 2.0e-3, betas: [0.0, 0.99], weight_decay: 0.2}
  discriminator: {name: adamw, lr: 2.0e-3, betas: [0.0, 0.99], weight_decay: 0.2}
train:
  steps: 2400
  batch_size: 64
  reuse_fakes: true  # For these nets, the steps that it saves are worth more than fresh fakes.
log:
  every: 100
eval:
  every: 500
