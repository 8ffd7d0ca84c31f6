name: supervised
classes: null
label_smoothing: 0.0
