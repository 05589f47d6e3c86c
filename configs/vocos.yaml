# Sound from mel spectrograms, with a net that runs at the frames' rate.
# Vocos (Siuzdak, arXiv:2306.00814). Departure: G's weights are averaged.
task:
  name: vocode
  mel: {style: vocos, bands: 100, fft: 1024, hop: 256, low: 0, high: null, centred: true}
  mel_l1: 45
  features: 1
  peak_db: [-6, -1]
data: {sample_rate: 24000, segment: 16384}
model:
  name: vocos
  args: {width: 512}
loss: {name: hinge, for_generator: true}
optim:
  generator: {name: adamw, lr: 5.0e-4, betas: [0.8, 0.9]}
  discriminator: {name: adamw, lr: 5.0e-4, betas: [0.8, 0.9]}
schedule: {name: cosine}
ema: {half_life_images: 11085} # A decay of 0.999 a step.
train: {steps: 1000000, batch_size: 16, reuse_fakes: true}

fine_tuning:
  train: {steps: 100000}
