"""`sslrun compare` scores several networks on the same images."""
