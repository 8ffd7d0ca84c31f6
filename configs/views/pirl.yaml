# The local view is the one that is cut into tiles.
global_count: 1
global_scale: ${by_size:[0.3,1.0],[0.08,1.0]}
local_count: 1
local_size: ${by_size:${data.size},255}
local_scale: [0.6, 1.0]
jitter_p: ${by_size:0.8,1.0}
hue: ${by_size:0.1,0.2}
