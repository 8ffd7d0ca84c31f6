"""The probe's tokens against the hidden states of transformers, timm and torchvision."""

import pytest
import timm
import torch
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.vision_transformer import VisionTransformer

from sslrun.errors import UserError
from sslrun.evaluation.tokens import BlockTokens
from sslrun.models.convnet import ConvNet, ConvNetConfig
from sslrun.models.wrapped import Wrapped
from tests.support.published import assert_same, opened, shaken, timm_folder

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
TIMM_VIT = {"depth": 3, "embed_dim": 32, "num_heads": 2, "patch_size": 4, "img_size": 16}


def assert_probes(backbone, states, leading):
    """`states` are the normalised outputs of the blocks, with `leading` tokens in front of the patches."""
    class_tokens = [tokens[:, 0] for tokens in states]
    mean_patch = states[-1][:, leading:].mean(dim=1)
    for blocks, patch_mean in [(3, False), (2, True), (1, True)]:
        tokens = BlockTokens(backbone.eval(), blocks, patch_mean)
        expected = torch.cat(class_tokens[-blocks:] + [mean_patch] * patch_mean, dim=1)
        assert_same(tokens(IMAGES), expected)
        assert tokens.width == expected.shape[1]


def states_of(network, norm, blocks):
    states = []
    hooks = [block.register_forward_hook(lambda _, inputs, output: states.append(norm(output))) for block in blocks]
    network(IMAGES)
    for hook in hooks:
        hook.remove()
    return states


def test_our_vit_gives_timms_intermediate_layers():
    peer = timm_folder("vit", "vit_tiny_patch16_224", **TIMM_VIT)
    layers = peer.get_intermediate_layers(IMAGES, n=3, return_prefix_tokens=True, norm=True)
    assert_probes(opened("vit", 16).backbone, [torch.cat([first, patches], dim=1) for patches, first in layers], 1)


@pytest.mark.slow
def test_a_model_of_transformers_gives_its_hidden_states():
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = transformers.Dinov2WithRegistersConfig(**sizes, num_register_tokens=2)
    peer = shaken(transformers.Dinov2WithRegistersModel(config))
    peer.save_pretrained("dinov2")
    states = peer(IMAGES, output_hidden_states=True).hidden_states[1:]
    assert_probes(opened("dinov2", 16).backbone, [peer.layernorm(tokens) for tokens in states], 3)


@pytest.mark.parametrize(
    "arch", ["vit_small_patch14_reg4_dinov2", "deit_tiny_distilled_patch16_224", "vit_small_patch16_dinov3"]
)
def test_timms_models_give_their_blocks_outputs(arch):
    peer = shaken(timm.create_model(arch, num_classes=0, **TIMM_VIT))
    assert_probes(Wrapped(peer, 32), states_of(peer, peer.norm, peer.blocks), peer.num_prefix_tokens)


def test_torchvisions_vit_gives_its_blocks_outputs():
    peer = shaken(VisionTransformer(16, 4, num_layers=3, num_heads=2, hidden_dim=32, mlp_dim=32))
    outputs = create_feature_extractor(peer, [f"encoder.layers.encoder_layer_{block}" for block in range(3)])(IMAGES)
    assert_probes(Wrapped(peer, 32), [peer.encoder.ln(tokens) for tokens in outputs.values()], 1)


def test_a_network_without_class_tokens_or_with_too_few_blocks_is_refused():
    pooled = timm.create_model("vit_tiny_patch16_224", class_token=False, global_pool="avg", **TIMM_VIT)
    for backbone in (ConvNet(ConvNetConfig("convnet", width=4)), Wrapped(pooled, 32)):
        with pytest.raises(UserError, match="need a ViT"):
            BlockTokens(backbone, 1, True)
    with pytest.raises(UserError, match="has 3 blocks"):
        BlockTokens(Wrapped(timm.create_model("vit_tiny_patch16_224", **TIMM_VIT), 32), 4, False)
