import pytest
import torch

import transformers_vilamr as vilamr
from transformers_vilamr.model.connector import ViLaMRConnector

VISION, CONV = 6, 10


def connector_and_features():
    torch.manual_seed(0)
    text_config = {"model_type": "llama", "hidden_size": 32}
    config = vilamr.ViLaMRConfig(text_config=text_config, image_size=56, num_prefix_tokens=0, conv_feature_norm=True)
    return ViLaMRConnector(config, VISION, CONV), torch.randn(3, config.grid_size**2, VISION + CONV)


def test_a_huge_conv_channel_does_not_drown_the_others():
    connector, features = connector_and_features()
    like_convnext_tiny = features.clone()
    like_convnext_tiny[..., -1] = 600 * features[..., -1] + 1200
    torch.testing.assert_close(connector(like_convnext_tiny), connector(features), atol=1e-4, rtol=0)


def test_normalised_views_do_not_depend_on_their_batch():
    connector, features = connector_and_features()
    features[1] = 7.0  # A blank view has no spread to divide by.
    torch.testing.assert_close(connector(features), torch.cat([connector(view[None]) for view in features]))
    assert len(connector(features[:0])) == 0


def test_without_views_every_weight_gets_a_gradient_and_the_activation_is_not_called(assembled):
    connector = assembled[0].model.connector
    connector.act.register_forward_pre_hook(lambda *_: pytest.fail("A kernel would be launched on an empty tensor."))
    connector(torch.zeros(0, connector.grid_size**2, sum(connector.feature_sizes))).sum().backward()
    assert all(weight.grad is not None for weight in connector.parameters())
