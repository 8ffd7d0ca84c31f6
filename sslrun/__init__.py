"""Self-supervised pretraining of image models. Importing this package does not import torch."""

import os

__version__ = "0.1.0"

# In a checkout, apps/ and configs/ lie beside this package; in a wheel they lie inside it.
if not os.path.isdir(os.path.join(__path__[0], "apps")):
    __path__.append(os.path.dirname(__path__[0]))
