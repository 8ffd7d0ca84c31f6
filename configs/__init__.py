"""Hydra's config groups. Installed as sslrun.configs."""
