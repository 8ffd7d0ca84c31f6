import itertools

import pytest
import torch
import torch.nn.functional as F

from sslrun.methods.simclr import nt_xent


def by_the_paper(projections, temperature):
    """Algorithm 1. With more than two views, a pair does not compete with the image's other views."""
    count, views, _ = projections.shape
    terms = []
    for image, (first, second) in itertools.product(range(count), itertools.permutations(range(views), 2)):
        rivals = [projections[image, second], *(view for n in range(count) if n != image for view in projections[n])]
        scores = (F.cosine_similarity(projections[image, first][None], torch.stack(rivals)) / temperature).exp()
        terms.append(-(scores[0] / scores.sum()).log())
    return torch.stack(terms).mean()


@pytest.mark.parametrize(("count", "views"), [(7, 2), (4, 3), (1, 2)])
@pytest.mark.parametrize("temperature", [0.05, 0.5])
def test_the_loss_and_its_gradient(count, views, temperature):
    projections = torch.randn(count, views, 5, dtype=torch.float64, generator=torch.manual_seed(0), requires_grad=True)
    ours, theirs = nt_xent(projections, temperature), by_the_paper(projections, temperature)
    torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, projections) for loss in (ours, theirs)), atol=1e-12, rtol=0)
