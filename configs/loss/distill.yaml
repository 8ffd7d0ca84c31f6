# docs/distilling.md has the measurements behind these.
name: distill
global_loss: cosine
patch_loss: cosine
patch_weight: 1.0
patch_grid: student
temperature: 0.07
queue_length: 4096
