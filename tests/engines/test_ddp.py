import pytest

from sslrun.errors import UserError
from tests.support.commands import CONFIG_DIR, SMALL, TINY, refused
from tests.support.objects import config_of, started_learner
from tests.support.ranks import on_ranks


def gradient_storages(config):
    learner, steps = started_learner(config, 4)
    addresses = []
    for step in steps:
        learner.step(*step)
        addresses.append({name: weight.grad.data_ptr() for name, weight in learner.method.named_parameters()})
    gradients = [weight.grad for weight in learner.method.parameters()]
    if config.distributed.gradient_as_bucket_view:
        assert addresses[1] == addresses[2] == addresses[3]
        with pytest.raises(RuntimeError, match="views"):
            gradients[0].detach_()
    return len({gradient.untyped_storage().data_ptr() for gradient in gradients}), len(gradients)


@pytest.mark.parametrize(
    "overrides", ["optim.clip_norm=0.1", "optim=lars", "train.precision=fp16", "train.micro_batch_size=3"]
)
def test_gradients_stay_views_of_one_bucket(images, overrides):
    assert on_ranks(2, gradient_storages, config_of(*images, *TINY, overrides))[0][0] == 1


def test_bucket_views_can_be_turned_off(images):
    config = config_of(*images, *TINY, "distributed.gradient_as_bucket_view=false")
    storages, gradients = on_ranks(2, gradient_storages, config)[0]
    assert storages == gradients


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_unused_parameter_is_named_with_the_cure(images, ranks):
    message = refused(*images, *SMALL, "loss=probe", "loss.unused=never", f"distributed.nproc={ranks}", *CONFIG_DIR)
    assert "never.bias, never.weight" in message and "distributed.find_unused_parameters=true" in message


def test_a_static_graph_that_changes_is_refused(images):
    config = config_of(*images, *SMALL, "loss=probe", "loss.unused=varying", "distributed.static_graph=true")
    learner, steps = started_learner(config, 6)
    with pytest.raises(UserError, match=r"rare\.weight.*\n.*static_graph=false"):
        for step in steps:
            learner.step(*step)
