"""The `monitor` keys."""

from dataclasses import dataclass

from sslrun.settings import Section, setting


@dataclass
class MonitorConfig(Section):
    """These keys choose what is measured and where it is shown. None of them alters the training."""

    health: bool = setting(
        "Measure the features of a sample of images at each validation step. It needs neither labels nor "
        "validation images.",
        True,
        operational=True,
    )
    projector: bool = setting(
        "Show the features of a sample of images in TensorBoard's embedding projector.", True, operational=True
    )
    neighbours: bool = setting(
        "Draw a few images beside their nearest neighbours at each validation step.", True, operational=True
    )
    patches: bool = setting(
        "Draw the principal components of a few images' patch features as colours at each validation step.",
        True,
        operational=True,
    )
    images: int = setting(
        "The sample for the health metrics, the projector and the neighbours holds at most this many images.",
        1024,
        at_least=2,
        at_most=16_384,
        operational=True,
    )
    probe: bool = setting(
        "Train a linear classifier on the detached features, if the training images have labels.",
        True,
        operational=True,
    )
    knn_images: int = setting(
        "Without labelled validation images, leave-one-out kNN scores at most this many labelled training images at "
        "each validation step; 0 scores none.",
        4096,
        at_least=0,
        operational=True,
    )
    worse: str = setting(
        "When the network is clearly worse than `model.weights`, `warn` prints a warning and `stop` also ends the run.",
        "warn",
        choices=("warn", "stop"),
        operational=True,
    )
    alarm: str = setting(
        "When the features collapse, `warn` prints a warning and `stop` also ends the run. `none` does not check.",
        "warn",
        choices=("warn", "stop", "none"),
        operational=True,
    )
    alarm_every: int = setting(
        "The collapse alarm checks the features every this many steps.", 20, at_least=1, operational=True
    )
    hyperparameters: bool = setting("Show the run's settings in TensorBoard's HParams table.", True, operational=True)
    mlflow: str | None = setting(
        "Also send the config, metrics and pictures to MLflow at this tracking URI, such as `sqlite:///mlflow.db` "
        "or a server's address.",
        None,
        operational=True,
        text=True,
    )
    wandb: str | None = setting(
        "Also send the config, metrics and pictures to this project of Weights & Biases.",
        None,
        operational=True,
        text=True,
    )

    @property
    def samples_features(self) -> bool:
        """Return whether anything needs the features of the sample of images."""
        return self.health or self.projector or self.neighbours
