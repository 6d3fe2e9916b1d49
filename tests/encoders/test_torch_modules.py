"""The adapter against the same models called by hand. All are tiny, and nothing is downloaded."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from jepa_readability import InputError
from jepa_readability.encoders.torch_inputs import Preprocessing, black_and_white, channel_weights
from jepa_readability.encoders.torch_modules import adapt

IMAGES = np.random.default_rng(0).random((5, 8, 8, 3), np.float32)
PIXELS = torch.tensor(IMAGES).permute(0, 3, 1, 2)
VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"intermediate_size": 8, "image_size": 8, "patch_size": 4}


def outputs(source, **changes):
    model = adapt(source)
    return model.model(dataclasses.replace(model.preprocessing(), **changes)).outputs(IMAGES)


def close(found, expected):
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


def test_a_module_is_evaluated_and_left_as_it_was():
    module = nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(6), nn.Dropout(), nn.Flatten()
    )
    module[0].eval()
    before, random = copy.deepcopy(module), torch.get_rng_state()
    layers = outputs(module)
    adapt(module).twin(1, IMAGES, Preprocessing())
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert all(torch.equal(x, before.state_dict()[k]) for k, x in module.state_dict().items())
    assert not any(m._forward_hooks for m in module.modules())
    assert torch.equal(random, torch.get_rng_state())
    assert len(layers) == 5 and not layers[-1].values.requires_grad
    close(layers[0].values, before[0](PIXELS).permute(0, 2, 3, 1))
    close(layers[-1].values, before.eval()(PIXELS))


class Vit(nn.Module):
    """With its tokens first, as PyTorch's attention has them by default."""

    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 1, 8))
        self.gain = nn.Parameter(torch.randn(8))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 8) for _ in range(2))

    def forward(self, x):
        x = torch.cat([self.token.expand(1, len(x), 8), self.embed(x).flatten(2).permute(2, 0, 1)])
        for block in self.blocks:
            x = block(x)
        return x[0] * self.gain


def test_tokens_first_and_a_class_token_are_found():
    module = Vit().eval()
    _, second, last = outputs(module)
    assert (second.name, second.prefix, last.name) == ("blocks.1", 1, "output")
    close(torch.tensor(second.vectors("class")) * module.gain.detach(), module(PIXELS))


def test_a_twin_keeps_no_trained_value():
    module = Vit()
    for weight in module.parameters():
        nn.init.constant_(weight, 7)
    first, again, other = (
        adapt(module).twin(seed, IMAGES, Preprocessing()).module.state_dict() for seed in (1, 1, 2)
    )
    assert all((x.abs() < 7).all() and torch.equal(x, again[k]) for k, x in first.items())
    assert not torch.equal(first["token"], other["token"])


def test_a_saved_model_gets_its_own_size_and_normalisation(tmp_path):
    config = transformers.Dinov2WithRegistersConfig(**VIT, num_register_tokens=4)
    model = transformers.Dinov2WithRegistersModel(config).eval()
    model.save_pretrained(tmp_path)
    saved = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}, "resample": 3}
    saved |= {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 1, 2]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(saved))
    x = nn.functional.interpolate(PIXELS, 16, mode="bicubic", antialias=True)
    mean, std = (torch.tensor(saved[key])[:, None, None] for key in ("image_mean", "image_std"))
    expected = model((x - mean) / std, output_hidden_states=True)
    first, last = outputs(str(tmp_path))
    close(first.tokens(), expected.hidden_states[1][:, 5:])
    close(last.vectors("mean"), expected.last_hidden_state[:, 5:].mean(1))
    close(last.vectors("class"), expected.pooler_output)
    # Nine tokens in all are a square too.
    assert outputs(str(tmp_path), size=(8, 8))[-1].tokens().shape == (5, 4, 8)


def test_a_resnet_gives_its_stages_without_its_head():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    layers = outputs(model)
    assert model.training and [x.values.shape[1:] for x in layers] == [(2, 2, 4), (1, 1, 6)]
    close(layers[-1].vectors("mean"), model.eval().resnet(PIXELS).pooler_output.flatten(1))


def test_clip_gives_its_image_tower_at_any_size():
    text = {k: v for k, v in VIT.items() if k not in ("image_size", "patch_size")}
    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config=VIT, text_config=text))
    close(outputs(model)[-1].values, model.eval().vision_model(PIXELS).last_hidden_state)
    assert outputs(model, size=(12, 12))[0].tokens().shape == (5, 9, 8)


def test_a_masked_autoencoder_sees_every_patch_in_order():
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT))
    first, second = (outputs(model)[-1].tokens() for _ in range(2))
    assert first.shape == (5, 4, 8) and (first == second).all() and model.config.mask_ratio == 0.75


def test_models_that_would_mislead_are_refused(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**VIT)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for change, cause in [
        ({"num_hidden_layers": 3}, "which would be random"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}, "never run"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=cause):
            adapt(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "options", "depth", "prefix"),
    [
        ("resnet10t", {}, 5, 0),
        ("vit_tiny_patch16_224", {"img_size": 32, "depth": 2, "reg_tokens": 4}, 2, 5),
    ],
)
def test_timm(name, options, depth, prefix):
    model = pytest.importorskip("timm").create_model(name, **options).eval()
    inputs = adapt(model).preprocessing()
    assert inputs.size == (options.get("img_size", 176),) * 2
    layers = outputs(model)
    expected = model.forward_features(inputs(IMAGES, "cpu"))
    expected = expected[:, prefix:].mean(1) if prefix else expected.mean((2, 3))
    assert len(layers) == depth
    close(layers[-1].vectors("mean"), expected)


def test_channels_and_units():
    thirds = [[3 / 4, 0, 0], [1 / 4, 1 / 2, 0], [0, 1 / 2, 1 / 4], [0, 0, 3 / 4]]
    assert channel_weights(4, 3).tolist() == thirds
    assert channel_weights(1, 3).tolist() == [[1, 1, 1]]
    spans = {(0, 1): (0, 1), (3, 250): (0, 255), (0, 16): (0, 16), (-2, 3): (-2, 3)}
    assert {span: black_and_white(span) for span in spans} == spans
    close(Preprocessing(span=(0, 255))(IMAGES * 255, "cpu"), PIXELS)


def test_convolutions_run_in_full_float32_and_the_users_choice_comes_back():
    seen, switch = [], torch.backends.cudnn.conv
    module = torch.nn.Conv2d(IMAGES.shape[-1], 2, 1)
    module.register_forward_hook(lambda *_: seen.append(switch.fp32_precision))
    model = adapt(module)
    model.model(model.preprocessing()).outputs(IMAGES)
    assert set(seen) == {"ieee"} and switch.fp32_precision == "tf32"
