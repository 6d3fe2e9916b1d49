"""Pretrained families, on tiny random configs, against their own processors and outputs."""

import numpy as np
import pytest
import torch
import transformers as hf

import jepa_readability as jr
from jepa_readability.encoders.torch_inputs import Preprocessing
from jepa_readability.encoders.torch_modules import adapt

IMAGES = np.random.default_rng(0).integers(256, size=(16, 40, 48, 3), dtype=np.uint8)
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
SQUARE, MLP = VIT | {"image_size": 32}, {"intermediate_size": 16}
CROP = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
PLAIN = {"size": {"height": 32, "width": 32}}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
# The config, the processor and its options, the number of layers, and the tokens before the grid.
FAMILIES = {
    "ViT": (SQUARE | MLP, "ViT", PLAIN, 2, 1),
    "DeiT": (SQUARE | MLP, "DeiT", CROP, 2, 2),
    "Beit": (SQUARE | MLP, "Beit", PLAIN, 2, 1),
    "IJepa": (SQUARE | MLP, "ViT", PLAIN, 2, 0),
    "Dinov2": (SQUARE, "Bit", CROP, 2, 1),
    "Dinov2WithRegisters": (SQUARE | {"num_register_tokens": 8}, "Bit", CROP, 2, 9),
    "DINOv3ViT": (SQUARE | MLP | {"num_register_tokens": 4}, "ViT", PLAIN, 2, 5),
    "CLIPVision": (SQUARE | MLP, "CLIP", CROP, 2, 1),
    "SiglipVision": (SQUARE | MLP, "Siglip", PLAIN, 2, 0),
    "Swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
        "ViT",
        PLAIN,
        2,
        0,
    ),
    "ResNet": (STAGES | {"embedding_size": 8}, "ConvNext", {"size": {"shortest_edge": 32}}, 4, 0),
    "ConvNext": (STAGES, "ConvNext", {"size": {"shortest_edge": 32}}, 4, 0),
    "Segformer": (STAGES | {"num_attention_heads": [1, 1, 1, 1]}, "Segformer", PLAIN, 4, 0),
    "MobileViT": (
        {"image_size": 64, "hidden_sizes": [8, 8, 8]},
        "MobileViT",
        {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}},
        5,
        0,
    ),
}


def loaded(model, folder, processor=None):
    model.save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    adapter = adapt(str(folder))
    return adapter, adapter.preprocessing_for(IMAGES, (0, 255), None, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_are_the_model_s_own_on_its_processor_s_pixels(tmp_path, family):
    config, name, options, layers, prefix = FAMILIES[family]
    model = getattr(hf, f"{family}Model")(getattr(hf, f"{family}Config")(**config)).eval()
    processor = getattr(hf, f"{name}ImageProcessor")(**options)
    adapter, steps = loaded(model, tmp_path, processor)
    pixels = processor(list(IMAGES), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(steps(IMAGES, "cpu"), pixels)
    outputs = adapter.model(steps).outputs(IMAGES)
    expected = model(pixels).last_hidden_state.detach()
    assert (len(outputs), outputs[-1].prefix) == (layers, prefix)
    torch.testing.assert_close(
        outputs[-1].values, expected.movedim(1, -1) if expected.ndim == 4 else expected
    )
    # Floats that are not whole levels keep their faint differences.
    faint = steps(IMAGES + 0.3, "cpu") - steps(IMAGES + 0.2, "cpu")
    assert faint.min() > 0


def test_an_alpha_channel_is_dropped(tmp_path):
    adapter, steps = loaded(
        hf.ViTModel(hf.ViTConfig(**SQUARE | MLP)), tmp_path, hf.ViTImageProcessor(**PLAIN)
    )
    opaque = np.pad(IMAGES, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    for images, span in ((opaque, (0, 255)), (opaque / 255, (0, 1))):
        own = adapter.preprocessing_for(images, span, None, True)
        torch.testing.assert_close(own(images, "cpu"), steps(IMAGES, "cpu"))


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_model_s_own_embedding_is_one_pooling(tmp_path, family):
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, **MLP}
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=SQUARE | MLP)
    adapter, steps = loaded(model := getattr(hf, f"{family}Model")(config).eval(), tmp_path)
    expected = model.get_image_features(pixel_values=steps(IMAGES, "cpu")).pooler_output.detach()
    np.testing.assert_allclose(
        adapter.model(steps).pooled(IMAGES, "auto")["pooler"], expected, atol=1e-5
    )


def test_a_video_model_sees_a_still_clip(tmp_path):
    predictor = {"pred_hidden_size": 12, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 1}
    model = hf.VJEPA2Model(hf.VJEPA2Config(**VIT, **predictor, crop_size=32)).eval()
    adapter, steps = loaded(model, tmp_path)
    expected = model.get_vision_features(torch.stack([steps(IMAGES, "cpu")] * 2, 1)).detach()
    np.testing.assert_allclose(adapter.model(steps)(IMAGES), expected, atol=1e-5)


def assert_fair(adapter, steps):
    twin = adapter.twin(1, IMAGES, steps)
    assert twin.model(steps).features(IMAGES).std(0).mean() > 0.01
    scales = (x for name, x in twin.module.named_parameters() if name.endswith(("weight", "gamma")))
    assert all(x.abs().max() > 1e-3 for x in scales)


def test_the_twin_of_a_deep_convolutional_net_is_alive(tmp_path):
    sizes = {
        "width_coefficient": 1.0,
        "depth_coefficient": 1.0,
        "hidden_dim": 1280,
        "image_size": 64,
    }
    assert_fair(*loaded(hf.EfficientNetModel(hf.EfficientNetConfig(**sizes)), tmp_path))


@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "test_vit"])
def test_timm_s_own_transform_and_a_fair_twin(name):
    timm, image = pytest.importorskip("timm"), pytest.importorskip("PIL.Image")
    adapter = adapt(model := timm.create_model(name).eval())
    steps = adapter.preprocessing_for(IMAGES, (0, 255), None, True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image.fromarray(x)) for x in IMAGES])
    assert (steps(IMAGES, "cpu") - pixels).abs().mean() < 0.01  # Pillow rounds to 8 bits.
    expected = model.forward_features(steps(IMAGES, "cpu")).detach()
    found = adapter.model(steps).outputs(IMAGES)[-1].values
    torch.testing.assert_close(found, expected.movedim(1, -1) if expected.ndim == 4 else expected)
    assert_fair(adapter, steps)


def test_a_fourth_band_is_kept(tmp_path):
    adapter, _ = loaded(
        hf.ViTModel(hf.ViTConfig(**SQUARE | MLP)), tmp_path, hf.ViTImageProcessor(**PLAIN)
    )
    for images in (IMAGES[..., :2], IMAGES[..., [0, 1, 2, 0]]):
        steps, changed = adapter.preprocessing_for(images, (0, 255), None, True), images.copy()
        changed[..., -1] = 0
        assert not torch.allclose(steps(images, "cpu"), steps(changed, "cpu"), atol=0.1)


def test_fractions_get_the_geometry_of_a_processor_that_crops_as_it_resizes():
    steps = Preprocessing(
        processor=hf.ConvNextImageProcessor(size={"shortest_edge": 24}, crop_pct=0.7), span=(0, 255)
    )
    moved = steps(IMAGES + 0.01, "cpu") - steps(IMAGES, "cpu")
    torch.testing.assert_close(moved, torch.full_like(moved, 0.01 / 255 / 0.5), atol=3e-5, rtol=0)


def test_a_sweep_does_not_take_the_processor_s_rounding_for_stripes(tmp_path):
    in_levels = hf.BitImageProcessor(**CROP, do_rescale=False, do_normalize=False)
    loaded(hf.ViTModel(hf.ViTConfig(**SQUARE | MLP)), tmp_path, in_levels)
    model, rounded = hf.AutoModel.from_pretrained(tmp_path), []
    model.embeddings.register_forward_pre_hook(
        lambda _, given: rounded.append(torch.equal(given[0], given[0].round()))
    )
    images = np.random.default_rng(0).integers(256, size=(60, 6, 6, 3), dtype=np.uint8)
    jr.evaluate(model, images, plants="sweep")
    assert rounded and not any(rounded)
