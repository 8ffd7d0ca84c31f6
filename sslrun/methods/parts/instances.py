"""The loss of telling an image's row of the memory bank from other rows, which NPID and PIRL share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.memory_bank import BankConfig, MemoryBank
from sslrun.seeding import Stream, derive, shuffled
from sslrun.settings import probability, setting


@dataclass
class InstanceConfig(BankConfig):
    temperature: float = setting(
        "The contrastive loss divides the cosine similarities by this temperature.", at_least=0.001
    )
    negatives: int = setting(
        "Each step draws this many rows of the memory bank as negatives, or takes all if there are fewer.", at_least=1
    )
    bank_momentum: float = probability(
        "An image's row of the memory bank keeps this share of itself, and takes the rest from the new embedding."
    )
    nce: bool = setting(
        "Use the paper's noise-contrastive estimation; false uses the cross-entropy of a softmax over the negatives."
    )
    encoded_start: bool = setting(
        "Fill the memory bank with the network's embeddings before the first step; false starts with random rows."
    )


class Candidates(NamedTuple):
    """Holds the unit vectors among which each of n embeddings has to find its own."""

    positives: Tensor
    """These are [n, dim]."""
    negatives: Tensor
    """These are [m, dim]."""
    is_own: Tensor
    """This is [n, m]: true where a negative is the sample's own image, which then does not count."""


def candidates_from_bank(bank: MemoryBank, indices: Tensor, count: int, step: int, like: Tensor) -> Candidates:
    """Return the rows of these images, and `count` different rows that depend only on the step."""
    places = np.arange(min(count, len(bank)))
    drawn = to_device(shuffled(places, len(bank), derive(Stream.NEGATIVES, step)), like)
    return Candidates(bank.read(indices, like.dtype), bank.read(drawn, like.dtype), indices[:, None] == drawn)


def candidates_from_batch(embeddings: Tensor) -> Candidates:
    """Let a validation batch's own `embeddings` [n, dim] stand in for the bank."""
    rows = F.normalize(embeddings, dim=1)
    return Candidates(rows, rows, torch.eye(len(rows), dtype=torch.bool, device=rows.device))


def instance_loss(embeddings: Tensor, candidates: Candidates, config: InstanceConfig) -> Tensor:
    """Return the mean loss of `embeddings` [n, dim]. The names are those of Wu et al., 2018."""
    f = F.normalize(embeddings, dim=1) / config.temperature
    positive = (f * candidates.positives).sum(dim=1)  # [n]
    negative = f @ candidates.negatives.T  # [n, m]
    # Not -inf, which would give NaN gradients where nothing else is left.
    negative = negative.masked_fill(candidates.is_own, torch.finfo(f.dtype).min / 2)
    if not config.nce:
        return (torch.logaddexp(positive, negative.logsumexp(dim=1)) - positive).mean()
    # With P = exp(logit) / Z, the posterior h = P / (P + m / images) is the sigmoid of the logit minus this offset.
    offset = math.log(len(candidates.negatives)) + _log_mean_exp(f.shape[1], config.temperature)
    log_h = F.logsigmoid(positive - offset)
    log_not_h = F.logsigmoid(offset - negative)
    return -(log_h + log_not_h.sum(dim=1)).mean()


def _log_mean_exp(dim: int, temperature: float) -> float:
    """Return log(Z / images): the log of the mean of exp(cosine / temperature) over all directions.

    The authors estimate it once, from the first batch and their random bank. This sums its power series.
    """
    k = np.arange(1, 30 + 2 / temperature)
    log_terms = np.cumsum(-np.log(4 * temperature**2 * k * (k - 1 + dim / 2)))
    return float(np.logaddexp.reduce(log_terms, initial=0.0))
