# Speech from mel spectrograms, for text-to-speech models.
# HiFi-GAN V1 (Kong et al., arXiv:2010.05646). model.args.version=2 or 3 gives the paper's smaller generators.
# Departures: G's weights are averaged, and the rate shrinks by 0.999 in 809 steps, an epoch of LJSpeech, on any data.
task:
  name: vocode
  mel: {style: hifigan, bands: 80, fft: 1024, hop: 256, low: 0, high: 8000, centred: false}
  mel_l1: 45
  features: 2
  peak_db: [-0.4455, -0.4455] # A peak of 0.95.
data: {sample_rate: 22050, segment: 8192}
model:
  name: hifigan
  args: {version: 1}
loss: {name: least_squares, halved: false}
optim:
  generator: {name: adamw, lr: 2.0e-4, betas: [0.8, 0.99]}
  discriminator: {name: adamw, lr: 2.0e-4, betas: [0.8, 0.99]}
schedule: {name: exponential, factor: 0.99999876}
ema: {half_life_images: 11085} # A decay of 0.999 a step.
train: {steps: 2500000, batch_size: 16, reuse_fakes: true}

fine_tuning:
  train: {steps: 300000}
