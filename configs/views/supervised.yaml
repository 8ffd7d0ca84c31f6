# A crop and a flip.
global_count: 1
global_scale: ${by_size:[0.5,1.0],[0.08,1.0]}
jitter_p: 0.0
grayscale_p: 0.0
