"""Measures how well a ranking by cosine similarity puts the images of a query's own class first.

Of equal scores the wrong class comes first, so that collapsed features gain nothing from the order of the files.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.errors import UserError
from sslrun.evaluation.accuracy import Labelled, percent
from sslrun.evaluation.headline import IMAGE_SCORES
from sslrun.runtime.rank_sync import Advance, ignore_progress

_SCORES_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}


def precisions(relevant: Tensor, every: Tensor) -> tuple[Tensor, Tensor]:
    """Return the precision at each relevant item, lowest score first, and how many others are level with it or ahead.

    `relevant` [queries, m] holds the scores of those among `every` [queries, n].
    """
    relevant = _sorted(relevant)
    every = _sorted(every)
    found = relevant.shape[1] - torch.searchsorted(relevant, relevant)
    listed = every.shape[1] - torch.searchsorted(every, relevant)
    return found.double() / listed, listed - found


def _sorted(scores: Tensor) -> Tensor:
    if scores.is_cuda:
        return scores.sort(dim=1).values.contiguous()
    return torch.from_numpy(np.sort(scores.contiguous().numpy(), axis=1))  # Vectorised, which torch's is not.


def retrieval_scores(
    gallery: Labelled, queries: Labelled | None, recall_at: list[int], advance: Advance = ignore_progress
) -> dict[str, Any]:
    """Return recall@k and the mean average precision, without the queries that have nothing to find.

    Without `queries`, each image of the gallery looks for the others.
    """
    asking = queries or gallery
    itself = int(queries is None)
    lengths = gallery.features.norm(dim=1).clamp(min=1e-12)
    at_once = max(1, _SCORES_AT_ONCE[lengths.device.type] // len(lengths))
    averages = []
    places = []
    done = 0
    # Blocks span classes, so that the gallery is not read once for each small class.
    for rows in asking.labels.argsort(stable=True).split(at_once):
        advance(done / len(asking.labels))
        done += len(rows)
        similarities = (F.normalize(asking.features[rows], dim=1) @ gallery.features.T).div_(lengths)
        if itself:
            similarities[torch.arange(len(rows), device=rows.device), rows] = -torch.inf
        labels, counts = asking.labels[rows].unique_consecutive(return_counts=True)
        for label, scores in zip(labels, similarities.split(counts.tolist()), strict=True):
            relevant = scores[:, gallery.labels == label]
            if relevant.shape[1] > itself:
                precision, others_ahead = precisions(relevant, scores)
                averages.append(precision[:, itself:].mean(dim=1))
                places.append(others_ahead[:, -1].clone())
    if not places:
        raise UserError("No query has another image of its class to find.\nRetrieval needs two images of a class.")
    first_hits = torch.cat(places)
    return {
        "top1": percent(first_hits == 0),
        **{f"recall_at_{k}": percent(first_hits < k) for k in sorted(recall_at)},
        "map": 100 * float(torch.cat(averages).mean()),
        "queries": len(first_hits),
        IMAGE_SCORES: (100 * torch.cat(averages)).tolist(),
    }
