# @package _global_
# docs/distilling.md has the measurements behind these.
loss:
  name: distill
  global_loss: cosine
  patch_loss: cosine
  patch_weight: 1.0
  patch_grid: student
  temperature: 0.07
  queue_length: 4096
# No term needs other images, so more and smaller steps learn sooner.
train:
  batch_size: 128
