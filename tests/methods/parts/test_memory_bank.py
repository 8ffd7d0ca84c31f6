"""The memory bank and its k-means."""

import pytest
import torch
import torch.nn.functional as F

from sslrun.methods.parts import kmeans as kmeans_module
from sslrun.methods.parts.kmeans import kmeans
from sslrun.methods.parts.memory_bank import MemoryBank
from sslrun.runtime import comm
from tests.support.ranks import on_ranks

REPEATING = torch.tensor([4, 9, 4, 2, 9, 4])


def seeded_bank(images=50):
    torch.manual_seed(0)
    return MemoryBank(images, 6).double()


def rows_of(bank):
    return bank.read(torch.arange(len(bank)), torch.float64)


def test_a_repeated_index_moves_its_row_once_to_its_first_embedding():
    bank = seeded_bank()
    embeddings, expected = torch.randn(6, 6, dtype=torch.float64), rows_of(bank)
    torch.testing.assert_close(expected.norm(dim=1), torch.ones(50, dtype=torch.float64), atol=5e-5, rtol=0)
    for index, place in ((4, 0), (9, 1), (2, 3)):
        expected[index] = F.normalize(0.3 * expected[index] + 0.7 * F.normalize(embeddings[place], dim=0), dim=0)
    bank.write(REPEATING, embeddings, momentum=0.3)
    torch.testing.assert_close(rows_of(bank), expected, atol=0.5 / (2**15 - 1), rtol=0)


def test_a_bank_refuses_to_work_in_a_validation():
    bank = seeded_bank().eval()
    with pytest.raises(RuntimeError, match="validation_loss"):
        rows_of(bank)
    with pytest.raises(RuntimeError, match="validation_loss"):
        bank.write(REPEATING, torch.ones(6, 6))


def test_kmeans_is_lloyds_algorithm_on_the_sphere(monkeypatch):
    monkeypatch.setattr(kmeans_module, "BLOCK_ELEMENTS", 50)
    bank = seeded_bank()
    rows = rows_of(bank)
    start = torch.cat([rows[:2], -rows[:2], 1e-3 * rows[2:3]])  # The last is too short to get any row.
    expected = start.clone()
    for _ in range(4):
        clusters = (rows @ expected.T).argmax(dim=1)
        for cluster in clusters.unique():
            expected[cluster] = F.normalize(rows[clusters == cluster].mean(dim=0), dim=0)
    centroids, clusters = kmeans(bank, start, 4)
    torch.testing.assert_close(centroids, expected, atol=1e-12, rtol=0)
    assert torch.equal(centroids[4], start[4]) and torch.equal(clusters, (rows @ expected.T).argmax(dim=1))


def written_and_clustered():
    bank = seeded_bank()
    bank.write(comm.own_rows(REPEATING), comm.own_rows(torch.randn(6, 6)), momentum=0.5)
    return [tensor.tolist() for tensor in (bank.storage, *kmeans(bank, rows_of(bank)[:5].float(), 3))]


def test_the_ranks_change_no_bit_even_in_fp32(monkeypatch):
    monkeypatch.setattr(kmeans_module, "BLOCK_ELEMENTS", 50)
    assert on_ranks(3, written_and_clustered) == [written_and_clustered()] * 3
