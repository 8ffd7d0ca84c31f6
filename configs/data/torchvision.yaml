name: torchvision
size: 32
