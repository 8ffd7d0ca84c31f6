global_scale: ${by_size:[0.3,1.0],[0.08,1.0]}
brightness: ${by_size:0.4,0.8}
contrast: ${by_size:0.4,0.8}
saturation: ${by_size:0.4,0.8}
hue: ${by_size:0.1,0.2}
blur_p: ${by_size:[0.0],[0.5]}
