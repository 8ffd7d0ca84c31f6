# For small images: milder crops and no blur.
global_scale: ${by_size:[0.3,1.0],[0.08,1.0]}
saturation: 0.2
blur_p: ${by_size:[0.0],[1.0,0.1]}
solarize_p: [0.0, 0.2]
