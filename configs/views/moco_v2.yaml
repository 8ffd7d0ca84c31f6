# For small images: milder crops and no blur.
global_scale: ${by_size:[0.3,1.0],[0.2,1.0]}
blur_p: ${by_size:[0.0],[0.5]}
