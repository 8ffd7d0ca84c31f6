# Most of the image, and often without the colours that would give the order away.
global_count: 1
global_scale: [0.6, 1.0]
jitter_p: 0.0
grayscale_p: ${by_size:0.3,0.66}
