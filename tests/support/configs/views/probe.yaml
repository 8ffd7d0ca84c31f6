global_scale: [0.4, 1.0]
local_count: 1
local_size: 12
blur_p: [0.5]
solarize_p: [0.0, 0.3]
