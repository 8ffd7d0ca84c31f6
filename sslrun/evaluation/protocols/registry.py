"""Lists the protocols that `eval=` can select. A line here also enrols one in the help, the reference and the tests."""

from sslrun.evaluation.protocols.base import EvalProtocol
from sslrun.evaluation.protocols.finetune import Finetune
from sslrun.evaluation.protocols.health import Health
from sslrun.evaluation.protocols.knn import Knn
from sslrun.evaluation.protocols.linear import Linear
from sslrun.evaluation.protocols.low_shot import LowShot
from sslrun.evaluation.protocols.retrieval import Retrieval
from sslrun.evaluation.protocols.segmentation import Segmentation

PROTOCOLS: dict[str, type[EvalProtocol]] = {
    "knn": Knn,
    "linear": Linear,
    "low_shot": LowShot,
    "finetune": Finetune,
    "retrieval": Retrieval,
    "segmentation": Segmentation,
    "health": Health,
}
