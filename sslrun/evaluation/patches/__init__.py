"""What is made of feature maps: segmentation by frozen patch features, and pictures of them."""
