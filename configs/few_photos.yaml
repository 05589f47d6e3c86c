# New images like your own 100 to 5,000 photos, at 64 to 512 pixels.
# Projected GAN (Sauer et al., arXiv:2111.01007) with FastGAN's light G.
# Departures: ResNet-18 for EfficientNet; a further head on the pixels, and no colour augmentation, which keep the
# photos' colours; half the width; a quarter of the batch; and G first learns alone, from the Fréchet loss (Yang et al.,
# arXiv:2604.28190).
data: {resolution: 256, flip: true}
model:
  name: few_photos
  args: {width: 32, latent_dim: 64, backbone: resnet18, backbone_side: 128}
loss: {name: hinge}
augment: {name: diffaugment, policy: [translation, cutout], cutout: 0.2}
optim:
  generator: {name: adam, lr: 1.0e-3, betas: [0.0, 0.99]}
  discriminator: {name: adam, lr: 1.0e-3, betas: [0.0, 0.99]}
ema: {half_life_images: 20000}
train: {steps: 20000, batch_size: 16, pretrain_steps: 1000, pretrain_lr: 3.0e-3, d_warmup_steps: 50}
eval: {features: auto}

from_size:
  128:
    model.args: {width: 64, latent_dim: 256, backbone_side: 224}
    optim: {generator.lr: 2.0e-4, discriminator.lr: 2.0e-4}
    train: {steps: 100000, pretrain_lr: 1.0e-3}

fine_tuning:
  train: {pretrain_steps: 0, d_warmup_steps: 0}
