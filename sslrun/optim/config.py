from dataclasses import dataclass

from sslrun.settings import Section, probability, setting

REFERENCE_BATCH_SIZE = 256


@dataclass
class OptimConfig(Section):
    name: str = setting(
        "Training uses this optimizer. `larc` is the variant of LARS in NVIDIA's apex, which SwAV uses.",
        "adamw",
        choices=("sgd", "adamw", "lars", "larc"),
    )
    lr: float | None = setting(
        "The learning rate peaks at this value, whatever the batch size; null scales `optim.base_lr` to the batch.",
        None,
        at_least=0,
    )
    base_lr: float = setting(
        "The learning rate peaks at this value for a batch of 256, and `optim.lr_scaling` scales it to other sizes.",
        1e-3,
        at_least=0,
    )
    lr_scaling: str = setting(
        "The peak learning rate grows with the batch size by this rule, unless `optim.lr` is set.",
        "sqrt",
        choices=("linear", "sqrt", "none"),
    )
    warmup_fraction: float = probability("The learning rate warms up linearly during this share of the steps.", 0.1)
    final_lr_fraction: float = probability("The cosine decay of the learning rate ends at this share of its peak.", 0.0)
    weight_decay: float = setting(
        "This weight decay applies to the parameters that `optim.decayed` names.",
        0.05,
        at_least=0,
    )
    final_weight_decay: float | None = setting(
        "The weight decay moves to this value at the end, along half a cosine; null keeps it constant.",
        None,
        at_least=0,
    )
    layer_decay: float = setting(
        "Each of the backbone's blocks gets the learning rate of the next block, multiplied by this factor.",
        1.0,
        above=0,
        at_most=1,
    )
    patch_lr_factor: float = setting(
        "The learning rate of a ViT's patch projection is multiplied by this factor; 0 freezes that layer.",
        1.0,
        at_least=0,
    )
    bias_lr_factor: float = setting(
        "The learning rate of norms, biases, tokens and position embeddings is multiplied by this factor.",
        1.0,
        at_least=0,
    )
    constant_lr: list[str] = setting(
        "These submodules of the method, such as `predictor`, keep the peak learning rate throughout.", []
    )
    clip_norm: float | None = setting(
        "The gradient is clipped to this norm, as `optim.clip_scope` says; null does not clip it.", None, above=0
    )
    momentum: float = setting("SGD and LARS use this momentum.", 0.9, at_least=0, below=1)
    trust: float = setting(
        "LARS scales a tensor's gradient to this share of the tensor's norm, which is the trust coefficient.",
        0.001,
        above=0,
    )
    trust_clip: bool = setting(
        "Cap LARS's scale at the learning rate instead of multiplying the two, as LARC does.", False
    )
    betas: list[float] = setting(
        "AdamW averages the gradient and its square with these two decay rates.",
        [0.9, 0.999],
        length=2,
        at_least=0,
        below=1,
    )
    eps: float = setting("AdamW adds this to the denominator of its update.", 1e-8, above=0)
    nesterov: bool = setting("SGD and LARS use Nesterov's momentum.", False)
    decayed: str = setting(
        "Weight decay, and the scaling of LARS, apply to the layers' `weights`; with `tokens` also to tokens and "
        "position embeddings; or to `all` parameters, norms and biases included.",
        "weights",
        choices=("weights", "tokens", "all"),
    )
    clip_scope: str = setting(
        "`optim.clip_norm` holds for the `whole` gradient, for each `module` of the method, such as its backbone and "
        "its head, or for each `tensor`.",
        "whole",
        choices=("whole", "module", "tensor"),
    )
    keep_frozen_gradients: bool = setting(
        "A layer that the method freezes at the start still has a gradient, which counts in the clipping and in the "
        "optimizer's averages, as in DINOv2.",
        False,
    )
    warmup_start: float | None = probability(
        "The first step of the warm-up has this share of the peak learning rate; null starts one step above zero.", None
    )
    warmup_reaches_peak: bool = setting(
        "The last step of the warm-up has the peak learning rate; with false, only the step after it does.", True
    )
    lr_by_epoch: bool = setting("The learning rate changes only at the start of an epoch, and not at each step.", False)
    lr_drops: list[float] | None = probability(
        "The learning rate drops tenfold at each of these shares of the schedule; null follows a cosine instead.", None
    )

    def peak_lr(self, batch_size: int) -> float:
        if self.lr is not None:
            return self.lr
        exponent = {"linear": 1, "sqrt": 0.5, "none": 0}[self.lr_scaling]
        return self.base_lr * (batch_size / REFERENCE_BATCH_SIZE) ** exponent
