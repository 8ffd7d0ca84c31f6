"""`sslrun.load` on other programs' models."""

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import sslrun
from sslrun.errors import UserError
from tests.support.images import texture
from tests.support.ranks import on_ranks


def test_a_bare_file_asks_for_what_its_tensors_do_not_tell(monkeypatch):
    timm = pytest.importorskip("timm")
    warnings = []
    monkeypatch.setattr("sslrun.api.load.log.warning", warnings.append)
    theirs = timm.create_model("vit_tiny_patch16_224", embed_dim=40, num_heads=5, depth=1, num_classes=0).eval()
    save_file(theirs.state_dict(), "vit.safetensors")
    with pytest.raises(UserError, match=r"(?s)add model\.heads=NUMBER.*sslrun\.load takes the keys"):
        sslrun.load("vit.safetensors")
    backbone, preprocess = sslrun.load("vit.safetensors", model={"heads": 5})
    images = preprocess(Image.fromarray(texture(30, 40)))[None]
    torch.testing.assert_close(backbone(images), theirs(images), atol=1e-5, rtol=0)
    (patches,) = backbone.feature_maps(images)
    torch.testing.assert_close(patches.flatten(2).mT, theirs.forward_features(images)[:, 1:], atol=1e-5, rtol=0)
    assert "does not tell its preprocessing" in warnings[0]
    with pytest.raises(UserError, match="model= takes keys"):
        sslrun.load("vit.safetensors", model="vit_base")


@torch.no_grad()
def compare_patches():
    from transformers import AutoModel

    backbone, preprocess = sslrun.load("hf://facebook/dinov2-small")
    images = preprocess(Image.fromarray(texture(300, 400)))[None]
    (patches,) = backbone.feature_maps(images)
    tokens = AutoModel.from_pretrained("facebook/dinov2-small")(images).last_hidden_state
    assert patches.shape == (1, 384, 16, 16) and not backbone.training
    torch.testing.assert_close(patches.flatten(2).mT, tokens[:, 1:], atol=1e-4 * tokens.abs().max().item(), rtol=0)


@pytest.mark.full
def test_a_model_of_the_hub_gives_the_patch_features_of_transformers():
    try:
        # In a fork, because the libraries start threads, and later tests fork from this process.
        on_ranks(1, compare_patches, timeout_s=300)
    except Exception as error:
        if "Cannot download" in str(error):
            pytest.skip(str(error))
        raise
