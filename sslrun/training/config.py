"""The keys of the `train` section."""

from dataclasses import dataclass

from sslrun.settings import Section, setting


@dataclass
class TrainConfig(Section):
    batch_size: int = setting("Each step trains on this many images, counted over all ranks.", 256, at_least=2)
    micro_batch_size: int | None = setting(
        "One forward pass on one rank takes this many images; null takes the rank's whole share of the batch.",
        None,
        at_least=1,
        operational=True,
    )
    epochs: int = setting("The schedule lasts this many epochs.", 100, at_least=1)
    steps: int | None = setting("The schedule lasts this many steps, whatever `train.epochs` says.", None, at_least=1)
    stop_at: int | None = setting(
        "The run saves and stops after this step, and its schedule stays as it is.", None, at_least=1, operational=True
    )
    precision: str = setting(
        "Chooses the number type of the training; `auto` is the fastest that the hardware does well, "
        "and `fp64` is for checking parity.",
        "auto",
        choices=("auto", "fp32", "bf16", "fp16", "fp64"),
    )
    compile: bool = setting("Compiles each block of the backbone with `torch.compile`.", False, operational=True)
    activation_checkpointing: bool = setting(
        "Recomputes each block's activations in backward, which saves memory and costs time.", False, operational=True
    )
    deterministic: bool = setting(
        "Allows only deterministic GPU kernels, and keeps the number of CPU threads fixed beside other busy processes.",
        False,
        operational=True,
    )
    profile: int = setting(
        "The profiler writes a trace of this many steps; 0 writes none.", 0, at_least=0, operational=True
    )
    log_every: int = setting("The run logs its figures once in this many steps.", 10, at_least=1, operational=True)
    defaults: str | None = setting(
        "sslrun sets this to a checksum of its defaults and recipes when a run begins. If they have changed when the "
        "run continues, it keeps the values that it began with.",
        None,
        operational=True,
    )

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or self.epochs * steps_per_epoch

    def pass_size(self, world_size: int) -> int:
        """Return the number of images that really go through one forward pass on one rank."""
        return min(self.micro_batch_size or self.batch_size, self.batch_size // world_size)
