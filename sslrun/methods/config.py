from dataclasses import dataclass

from sslrun.settings import setting


@dataclass
class MethodConfig:
    """Each method's file extends this, and its YAML gives the values."""

    name: str = setting("The method; `loss=NAME` sets it.")
