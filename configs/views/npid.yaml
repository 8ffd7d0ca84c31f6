global_count: 1
global_scale: ${by_size:[0.3,1.0],[0.2,1.0]}
jitter_p: ${by_size:0.8,1.0}
hue: ${by_size:0.1,0.4}
