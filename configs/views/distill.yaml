# One view for both networks.
global_count: 1
global_scale: ${by_size:[0.6,1.0],[0.25,1.0]}
jitter_p: 0.0
grayscale_p: 0.0
