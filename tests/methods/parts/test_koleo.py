import pytest
import torch
import torch.nn.functional as F

from sslrun.methods.parts.koleo import koleo


@pytest.mark.parametrize(("count", "groups"), [(8, [4, 4]), (9, [4, 5]), (3, [3])])
def test_neighbours_come_from_a_samples_group_and_the_last_group_takes_the_rest(count, groups):
    features = torch.randn(count, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    nearest = []
    for group in F.normalize(features, dim=1).split(groups):
        nearest += torch.cdist(group, group).fill_diagonal_(torch.inf).amin(dim=1)
    assert koleo(features, 4).item() == pytest.approx(-torch.stack(nearest).log().mean().item(), abs=1e-7)
