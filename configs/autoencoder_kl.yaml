# Compressing images to latents for diffusion, or tuning a published VAE.
# The KL autoencoder of latent diffusion (Rombach et al., arXiv:2112.10752), at f=8. The rate is 4.5e-6 times the batch.
# Departure: results come from an averaged generator.
task: {name: autoencode, summed: true, kl: 1.0e-6, adversarial: 0.5, backbone: vgg16}
data: {resolution: 256}
model:
  name: autoencoder_kl
  args: {width: 128}
loss: {name: hinge}
optim:
  generator: {name: adam, lr: 5.4e-5, betas: [0.5, 0.9]}
  discriminator: {name: adam, lr: 5.4e-5, betas: [0.5, 0.9]}
train: {steps: 250000, pretrain_steps: 50000, batch_size: 12, g_first: true}

# Gentler, as the net has little left to learn and much to lose.
fine_tuning:
  task.adversarial: 0.1
  optim.generator.lr: 1.0e-5
  train: {steps: 20000, pretrain_steps: 0}
