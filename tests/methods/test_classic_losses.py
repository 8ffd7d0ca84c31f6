"""Jigsaw, NPID, PIRL and DeepCluster v2 against their papers' formulas, written out with loops."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sslrun.methods.jigsaw import distant_permutations
from sslrun.methods.parts.instances import _log_mean_exp, candidates_from_bank
from sslrun.methods.parts.tiles import TilesConfig, cut_tiles
from sslrun.seeding import derive
from tests.methods.test_losses import LATE, assert_same, first_batch, leaf, method_of
from tests.support.commands import refused
from tests.support.objects import config_of

IMAGES = 40
INDICES = torch.tensor([3, 17, 0, 39, 21, 8])


def rows_of(method):
    return method.bank.read(torch.arange(IMAGES), torch.float64)


def negatives_of(method):
    """Return the indices of the rows that step LATE draws."""
    drawn = candidates_from_bank(method.bank, INDICES, method.config.negatives, LATE.step, leaf(1)).negatives
    return torch.cdist(drawn, rows_of(method)).argmin(dim=1).tolist()


def nce(embeddings, method):
    """Equations 4 to 7 of Wu et al. The mean in Z is integrated over the angle, whose density is sin^(dim - 2)."""
    tau, v, negatives = method.config.temperature, rows_of(method), negatives_of(method)
    angles = torch.linspace(0, math.pi, 10_001, dtype=torch.float64)
    density = angles.sin() ** (v.shape[1] - 2)
    z = IMAGES * ((angles.cos() / tau).exp() * density).sum() / density.sum()
    total = 0
    for f, i in zip(F.normalize(embeddings, dim=1), INDICES.tolist(), strict=True):
        p = (v @ f / tau).exp() / z
        h = p / (p + len(negatives) / IMAGES)
        total = total - h[i].log() - sum((1 - h[j]).log() for j in negatives if j != i)
    return total / len(embeddings)


@pytest.mark.parametrize("temperature", [0.07, 0.5])
def test_npid_is_noise_contrastive_estimation(temperature):
    method = method_of("npid", f"loss.images={IMAGES}", "loss.nce=true", f"loss.temperature={temperature}")
    f = leaf(6, 8)
    assert len(set(negatives_of(method))) == 23 and set(negatives_of(method)) & set(INDICES.tolist())
    assert_same(method.loss({"embeddings": f, "indices": INDICES}, LATE), nce(f, method), f)


def test_z_is_what_the_authors_estimate_from_a_random_bank():
    generator = torch.Generator().manual_seed(0)
    cosines = F.normalize(torch.randn(20_000, 128, generator=generator), dim=1)
    assert _log_mean_exp(128, 0.07) == pytest.approx(math.log((cosines / 0.07).exp().mean()), abs=0.01)


def test_npid_with_all_rows_is_the_non_parametric_softmax():
    method, f = method_of("npid", f"loss.images={IMAGES}", "loss.nce=false", "loss.negatives=4096"), leaf(6, 8)
    expected = F.cross_entropy(F.normalize(f, dim=1) @ rows_of(method).T / method.config.temperature, INDICES)
    assert_same(method.loss({"embeddings": f, "indices": INDICES}, LATE), expected, f)


def test_each_step_draws_other_negatives_and_all_rows_get_their_turn():
    bank = method_of("npid", f"loss.images={IMAGES}").bank
    own = [candidates_from_bank(bank, torch.arange(IMAGES), 10, step, leaf(1)).is_own for step in range(200)]
    counts = torch.stack(own).sum(dim=(0, 2))
    assert counts.sum() == 2000 and counts.min() > 25 and counts.max() < 75


def test_pirl_weighs_two_such_losses_and_remembers_the_image():
    method = method_of("pirl", f"loss.images={IMAGES}", "loss.nce=true", "loss.puzzle_weight=0.7")
    f, g = leaf(6, 8), leaf(6, 8)
    outputs = {"images": f, "puzzles": g, "indices": INDICES}
    assert_same(method.loss(outputs, LATE), 0.7 * nce(g, method) + 0.3 * nce(f, method), f, g)
    expected = rows_of(method)
    expected[INDICES] = F.normalize(expected[INDICES] + F.normalize(f.detach(), dim=1), dim=1)
    with torch.no_grad():
        method.after_step(outputs, LATE)
    torch.testing.assert_close(rows_of(method), expected, atol=2e-5, rtol=0)


def test_deepcluster_v2_predicts_the_clusters_of_the_bank():
    method, z = method_of("deepcluster_v2", f"loss.images={IMAGES}"), leaf(6, 4, 8)
    method.before_epoch(None, LATE)
    terms = []
    for centroids in method.centroids:
        clusters = (rows_of(method) @ centroids.T).argmax(dim=1)
        for view in F.normalize(z, dim=2).unbind(1):
            terms.append(F.cross_entropy(view @ centroids.T / 0.1, clusters[INDICES]))
    assert len(terms) == 12 and not torch.equal(method.centroids[0], method.centroids[1])
    assert_same(method.loss({"embeddings": z, "indices": INDICES}, LATE), sum(terms) / 12, z)


@pytest.mark.parametrize("grid", [2, 3])
def test_jigsaw_classifies_the_order_in_which_the_backbone_got_the_cells(grid):
    method, batch = method_of("jigsaw", f"loss.grid={grid}", "loss.tile_fraction=1").eval(), first_batch("jigsaw")
    outputs, side = method(batch), 16 // grid
    terms = []
    for image, label in zip(batch.views[0], outputs["classes"], strict=True):
        corners = [np.multiply(divmod(cell, grid), side) for cell in method.permutations[label]]
        tiles = torch.stack([image[:, top : top + side, left : left + side] for top, left in corners])
        logits = method.head(method.tile_head(method.backbone(tiles)).reshape(1, -1))[0]
        terms.append(logits.exp().sum().log() - logits[label])
    assert len(set(outputs["classes"].tolist())) > 3
    assert_same(method.loss(outputs, LATE), sum(terms) / len(terms), method.head[0].weight)


def mean_hamming_distance(permutations):
    return (permutations[:, None] != permutations).sum(axis=2).mean()


@pytest.mark.parametrize("count", [2, 10, 30])
def test_the_permutations_are_as_distant_as_those_of_the_papers_greedy_search(count):
    candidates = np.array(list(itertools.permutations(range(5))))
    greedy = [7]
    while len(greedy) < count:
        distances = (candidates[:, None] != candidates[greedy]).sum(axis=(1, 2))
        distances[greedy] = -1
        greedy.append(distances.argmax())
    assert mean_hamming_distance(distant_permutations(count, 5)) >= mean_hamming_distance(candidates[greedy])


@pytest.mark.parametrize(("count", "tiles"), [(24, 4), (2000, 9)])
def test_the_permutations_are_all_different(count, tiles):
    permutations = distant_permutations(count, tiles)
    assert len(np.unique(permutations, axis=0)) == count and (np.sort(permutations) == np.arange(tiles)).all()


def test_a_tile_lies_anywhere_within_its_cell():
    """Each pixel holds its own row and column."""
    view = torch.stack(torch.meshgrid(torch.arange(16), torch.arange(16), indexing="ij")).expand(200, -1, -1, -1)
    cells = np.tile(np.arange(9)[::-1], (200, 1))
    tiles = cut_tiles(view, derive(np.arange(200)), cells, TilesConfig("jigsaw", grid=3, tile_fraction=0.6))
    for cell, tile in zip(cells[0], tiles, strict=True):
        shifts = tile[:, :, 0, 0] - 5 * torch.tensor(divmod(cell, 3))
        assert set(map(tuple, shifts.tolist())) == set(itertools.product(range(3), repeat=2))
        assert torch.equal(tile - tile[:, :, :1, :1], view[:, :, :3, :3])


def test_the_published_sizes_give_vissls_tiles():
    config = config_of("loss=pirl", "data.size=224")
    assert config.loss.tile_side(config.views.sizes(224)[1]) == 64 and config.loss.tile_count == 9


def test_puzzles_that_cannot_be_made_are_refused():
    assert "4 tiles have 24 orders" in refused("loss=jigsaw", "loss.permutations=25")
    assert "tile of loss=pirl=10 is below model.patch_size=14" in refused(
        "loss=pirl", "model=vit_mini", "model.patch_size=14"
    )
