"""The public hooks through which evaluation observes and replaces parts of a method."""

from dataclasses import replace

from safetensors.torch import load

from sprompts.backbones.split_vit import SplitVit
from sprompts.methods.one_pass.method import OnePass
from sprompts.methods.two_pass.method import TwoPassConfig
from sprompts.methods.two_pass.s_iprompts import SIPrompts
from sprompts.model import Model
from sprompts.routing.router import Router


def test_two_pass_uses_the_injected_encoder_and_config(tiny_clip, make_samples):
    prompted_calls = []

    def create_method(backbone, options):
        def encode_pixels(pixels, prompt):
            prompted_calls.append(prompt is not None)
            return backbone.vit(pixels, prompt)

        return SIPrompts(
            backbone, options, config=TwoPassConfig(prompt_length=3), image_encoder=encode_pixels
        )

    model = Model(method="s-iprompts", backbone=tiny_clip, epochs=1, method_factory=create_method)
    assert len(load(model.learn("day", make_samples(0)).tensors)["prompts"]) == 3
    prompted_calls.clear()
    model.predict(make_samples(0)[0].image)
    assert prompted_calls == [False, True]


def test_one_pass_uses_the_injected_split_vit(tiny_clip, make_samples):
    batch_sizes = []

    class RecordingSplitVit(SplitVit):
        def run_shared_blocks(self, pixels):
            batch_sizes.append(len(pixels))
            return super().run_shared_blocks(pixels)

    def create_method(backbone, options):
        return OnePass(backbone, options, create_split_vit=RecordingSplitVit)

    model = Model(backbone=tiny_clip, method_factory=create_method)
    model.learn("day", make_samples(0))
    batch_sizes.clear()
    model.predict([sample.image for sample in make_samples(0, 1)])
    assert batch_sizes == [2]


def test_routing_features_are_reported_for_each_resolution(tiny_clip, make_samples):
    model = Model(backbone=tiny_clip)
    features_by_resolution = {}
    model.train_session("day", make_samples(0), on_routing_features=features_by_resolution.__setitem__)
    layout = model.method.get_session_layout()
    assert features_by_resolution.keys() == layout.routing_resolutions
    assert {features.shape for features in features_by_resolution.values()} == {(16, layout.centroid_width)}


def test_snapshot_predicts_with_replaced_routers(tiny_clip, make_samples):
    model = Model(backbone=tiny_clip)
    model.learn("day", make_samples(0))
    model.learn("night", make_samples(1))
    swapped_weights = [model.snapshot.weights[2], model.snapshot.weights[1]]
    routers = {
        resolution: Router(
            [weights.routing_centroids[resolution] for weights in swapped_weights], model.device
        )
        for resolution in model.snapshot.routers
    }
    image = make_samples(0)[0].image
    assert model.predict(image, snapshot=replace(model.snapshot, routers=routers)).domain == "night"
    assert model.predict(image).domain == "day"
