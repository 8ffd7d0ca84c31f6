"""Answers an override in VISSL's spelling with ours. It is never applied: the two often count in other units."""

from sslrun.errors import UserError

_SWITCHES = {
    "MODEL.SHARDED_DDP_SETUP.USE_SDP": "distributed=sharded_ddp",
    "OPTIMIZER.use_zero": "distributed=sharded_ddp",
    "MODEL.FSDP_CONFIG.AUTO_SETUP_FSDP": "distributed=fsdp",
    "OPTIMIZER.use_larc": "optim.name=larc",
    "SLURM.USE_SLURM": "the command sslrun submit",
}

_FOLLOWS_THE_IMAGES = "nothing: the memory bank has a row for each training image"

ANSWERS = {
    **_SWITCHES,
    "DISTRIBUTED.NUM_NODES": "distributed.nnodes={}",
    "DISTRIBUTED.NUM_PROC_PER_NODE": "distributed.nproc={}",
    "MACHINE.DEVICE": "distributed.device=cuda or cpu",
    "MODEL.SHARDED_DDP_SETUP.reduce_buffer_size": "distributed.reduce_buffer_size={}",
    "MODEL.SYNC_BN_CONFIG.CONVERT_BN_TO_SYNC_BN": "distributed.sync_batchnorm={}",
    "MODEL.AMP_PARAMS.USE_AMP": "train.precision=auto, bf16, fp16 or fp32",
    "MODEL.ACTIVATION_CHECKPOINTING.USE_ACTIVATION_CHECKPOINTING": "train.activation_checkpointing={}",
    "MODEL.WEIGHTS_INIT.PARAMS_FILE": "model.weights={}",
    "MODEL.GRAD_CLIP.MAX_NORM": "optim.clip_norm={}",
    "DATA.TRAIN.DATA_SOURCES": "data=folder or filelist",
    "DATA.TRAIN.DATASET_NAMES": "data=catalog",
    "DATA.TRAIN.DATA_PATHS": "data.path={}",
    "DATA.TEST.DATA_PATHS": "data.val_path={}",
    "DATA.TRAIN.BATCHSIZE_PER_REPLICA": "train.batch_size, the global batch: {} times the number of ranks",
    "DATA.TEST.BATCHSIZE_PER_REPLICA": "eval.batch_size",
    "DATA.TRAIN.DATA_LIMIT": "data.fraction, a share and not a count",
    "DATA.NUM_DATALOADER_WORKERS": "data.workers={}",
    "OPTIMIZER.name": "optim=sgd, adamw or lars",
    "OPTIMIZER.num_epochs": "train.epochs={}",
    "OPTIMIZER.weight_decay": "optim.weight_decay={}",
    "OPTIMIZER.momentum": "optim.momentum={}",
    "SEED_VALUE": "seed={}",
    "LOG_FREQUENCY": "train.log_every={}",
    "TEST_EVERY_NUM_EPOCH": "eval.every_steps, in steps",
    "REPRODUCIBILITY.CUDDN_DETERMINISTIC": "train.deterministic={}",
    "CHECKPOINT.DIR": "run.dir={}",
    "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY": "checkpoint.every_steps={}",
    "CHECKPOINT.CHECKPOINT_FREQUENCY": "checkpoint.every_steps, in steps",
    "SLURM.NAME": "cluster.job_name={}",
    "SLURM.PARTITION": "cluster.partition={}",
    "SLURM.TIME_HOURS": "cluster.time={}:00:00",
    "SLURM.CONSTRAINT": "cluster.constraint={}",
    "SLURM.MEM_GB": "cluster.mem_gb={}",
    "SLURM.NUM_CPU_PER_PROC": "cluster.cpus_per_task={}",
    "SLURM.ADDITIONAL_PARAMETERS": "cluster.sbatch, a list of sbatch options",
    "NEAREST_NEIGHBOR.TOPK": "eval.k={}",
    "NEAREST_NEIGHBOR.SIGMA": "eval.temperature={}",
    "LOSS.nce_loss_with_memory.temperature": "loss.temperature={}",
    "LOSS.nce_loss_with_memory.loss_type": "loss.nce=true, or false for cross_entropy",
    "LOSS.nce_loss_with_memory.loss_weights": "loss.puzzle_weight, the first of PIRL's two weights",
    "LOSS.nce_loss_with_memory.negative_sampling_params.num_negatives": "loss.negatives={}",
    "LOSS.nce_loss_with_memory.memory_params.momentum": "loss.bank_momentum={}",
    "LOSS.nce_loss_with_memory.memory_params.embedding_dim": "loss.output_dim={}",
    "LOSS.nce_loss_with_memory.memory_params.memory_size": _FOLLOWS_THE_IMAGES,
    "LOSS.nce_loss_with_memory.num_train_samples": _FOLLOWS_THE_IMAGES,
    "LOSS.deepclusterv2_loss.temperature": "loss.temperature={}",
    "LOSS.deepclusterv2_loss.num_clusters": "loss.prototypes for the size, and loss.clusterings for the list's length",
    "LOSS.deepclusterv2_loss.kmeans_iters": "loss.kmeans_iterations={}",
    "LOSS.deepclusterv2_loss.memory_params.embedding_dim": "loss.output_dim={}",
    "LOSS.deepclusterv2_loss.num_train_samples": _FOLLOWS_THE_IMAGES,
    "LOSS.ibot_loss.student_temp": "loss.temperature={}",
    "LOSS.ibot_loss.warmup_teacher_temp": "loss.teacher_temperature={}",
    "LOSS.ibot_loss.warmup_teacher_patch_temp": "loss.teacher_temperature={}, which class tokens share",
    "LOSS.ibot_loss.teacher_temp": "loss.final_teacher_temperature={}",
    "LOSS.ibot_loss.teacher_patch_temp": "loss.final_teacher_temperature={}, which class tokens share",
    "LOSS.ibot_loss.warmup_teacher_temp_epochs": "loss.temperature_warmup_epochs={}",
    "LOSS.ibot_loss.teacher_momentum": "loss.momentum={}",
    "LOSS.ibot_loss.center_momentum": "loss.center_momentum={}",
    "LOSS.ibot_loss.center_momentum2": "loss.center_momentum={}, which class tokens share",
    "LOSS.ibot_loss.lambda2": "loss.patch_weight={}",
    "DATA.TRAIN.LABEL_TYPE": "nothing: a method always knows its images' indices",
    # Whole sections, for the keys that are not above.
    "DISTRIBUTED": "the keys under distributed",
    "MODEL.FSDP_CONFIG": "distributed=fsdp",
    "MODEL.SYNC_BN_CONFIG": "distributed.sync_batchnorm",
    "MODEL.AMP_PARAMS": "train.precision",
    "MODEL.WEIGHTS_INIT": "model.weights alone, which finds the trunk in the file",
    "MODEL.TRUNK": "model=NAME",
    "MODEL.HEAD": "the keys under loss",
    "LOSS.nce_loss_with_memory": "loss=npid or pirl",
    "LOSS.deepclusterv2_loss": "loss=deepcluster_v2",
    "LOSS.ibot_loss": "loss=ibot",
    "LOSS": "loss=NAME and the keys under loss",
    "DATA.TRAIN.TRANSFORMS": "the keys under views",
    "DATA": "the keys under data",
    "OPTIMIZER.param_schedulers.lr": "optim.lr, or optim.base_lr to scale it with the batch",
    "OPTIMIZER": "the keys under optim",
    "CHECKPOINT.AUTO_RESUME": "nothing: a run always continues",
    "HOOKS.TENSORBOARD_SETUP": "nothing: TensorBoard is always on",
    "SLURM": "the keys under cluster",
}

_SWITCHED_OFF = {
    **{(key, "false"): f"leave it out; true would be {answer}" for key, answer in _SWITCHES.items()},
    ("CHECKPOINT.CHECKPOINT_ITER_FREQUENCY", "-1"): "use checkpoint.every_steps=null",
}
"""Values that need an answer of their own."""

RECIPES = {
    "jigsaw": "jigsaw_imagenet_resnet50",
    "npid": "npid_imagenet_resnet50",
    "pirl": "pirl_imagenet_resnet50",
    "deepcluster_v2": "deepcluster_v2_imagenet_resnet50",
    "ibot": "ibot_imagenet_vit_small",
    "rotnet": "rotnet_imagenet_resnet50",
    "simclr": "simclr_imagenet_resnet50",
    "moco": "moco_v2_imagenet_resnet50",
    "swav": "swav_imagenet_resnet50",
    "barlow_twins": "barlow_twins_imagenet_resnet50",
    "dino": "dino_imagenet_vit_small",
    "supervised": "supervised_imagenet_resnet50",
}
"""Our recipe for each of VISSL's folders under config/pretrain."""

_SECTIONS = {key.partition(".")[0] for key in ANSWERS}
_BY_LOWER_CASE = {key.lower(): key for key in ANSWERS}


def refuse_vissl_overrides(overrides: list[str]) -> None:
    """Raise a UserError with our key for each override that is in VISSL's spelling."""
    lines = []
    for override in overrides:
        key, _, value = override.lstrip("+~").partition("=")
        if key == "config" or key.startswith(("config.", "config/")) or key.partition(".")[0] in _SECTIONS:
            lines.append(f"  {key}: {_answer(key.removeprefix('config.'), value.strip('[]'))}")
    if lines:
        raise UserError("\n".join(["These are VISSL's keys, and sslrun has its own (see docs/vissl.md):", *lines]))


def _answer(key: str, value: str) -> str:
    if key.partition("/")[0] == "config":
        folder = f"{key}/{value}".partition("/pretrain/")[2].partition("/")[0]
        return f"use recipe={RECIPES.get(folder, 'NAME')}, or loss=NAME model=NAME data=NAME"
    if key.lower() == "loss.name" and f"LOSS.{value}" in ANSWERS:
        key = f"LOSS.{value}"
    value = {"True": "true", "False": "false"}.get(value, value)
    parts = key.lower().split(".")
    for length in range(len(parts), 0, -1):
        name = _BY_LOWER_CASE.get(".".join(parts[:length]))
        if name:
            return _SWITCHED_OFF.get((name, value.lower()), f"use {ANSWERS[name].format(value)}")
    return "has no counterpart"
