# For small images: milder crops and colours, no blur, and BYOL's solarization of the second view.
global_scale: ${by_size:[0.3,1.0],[0.08,1.0]}
brightness: ${by_size:0.4,0.8}
contrast: ${by_size:0.4,0.8}
saturation: ${by_size:0.4,0.8}
hue: ${by_size:0.1,0.2}
blur_p: ${by_size:[0.0],[0.5]}
solarize_p: ${by_size:[0.0,0.2],[0.0]}
