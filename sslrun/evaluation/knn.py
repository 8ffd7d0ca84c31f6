import torch.nn.functional as F
from torch import Tensor


class KnnClassifier:
    """Weighted votes of the k most similar features (Wu et al., 2018)."""

    def __init__(self, bank: Tensor, labels: Tensor, k: int, temperature: float) -> None:
        self._bank, self._labels = F.normalize(bank, dim=1), labels
        self._k, self._temperature = min(k, len(bank)), temperature
        self._classes = int(labels.max()) + 1

    def predict(self, queries: Tensor) -> Tensor:
        """Holds a matrix of queries times bank, so pass the queries in batches."""
        similarities, neighbours = (F.normalize(queries, dim=1) @ self._bank.T).topk(self._k)
        # Softmax scales all of a query's votes alike, and cannot overflow at a low temperature.
        weights = (similarities / self._temperature).softmax(dim=1)
        votes = weights.new_zeros(len(queries), self._classes)
        return votes.scatter_add_(1, self._labels[neighbours], weights).argmax(dim=1)
