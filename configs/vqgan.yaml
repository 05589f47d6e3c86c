# Compressing images to discrete codes, for models of tokens.
# VQGAN (Esser et al., arXiv:2012.09841), at f=16 with 1,024 codes. The rate is 4.5e-6 times the batch.
# Departure: results come from an averaged generator.
task: {name: autoencode, commitment: 1, adversarial: 0.8, backbone: vgg16}
data: {resolution: 256}
model:
  name: vqgan
  args: {width: 128}
loss: {name: hinge}
optim:
  generator: {name: adam, lr: 5.4e-5, betas: [0.5, 0.9]}
  discriminator: {name: adam, lr: 5.4e-5, betas: [0.5, 0.9]}
train: {steps: 500000, pretrain_steps: 250000, batch_size: 12, g_first: true}

fine_tuning:
  train.pretrain_steps: 0
