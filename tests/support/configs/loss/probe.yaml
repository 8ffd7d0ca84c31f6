name: probe
unused: none
dropout: 0.0
