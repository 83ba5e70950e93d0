"""A large image is decoded once, in `prepare_image`, whichever resolution its session uses."""

import numpy as np
import pytest
from fixtures.tiny_backbones import encode_png

from sprompts import Model


def test_a_large_image_is_not_decoded_again_for_a_thumbnail_session(tiny_clip, make_samples, monkeypatch):
    model = Model(backbone=tiny_clip, precision="fp32", epochs=0)
    model.learn("thumbnails", make_samples(0))
    model.learn("photos", make_samples(1, resolution=100))
    prepared_image = model.prepare_image(encode_png(np.random.default_rng(0).uniform(0, 255, (200, 200, 3))))
    expected = model.predict([prepared_image.data], "thumbnails")
    monkeypatch.setattr(
        "sprompts.data.loaded_image.decode_pixels", lambda *_: pytest.fail("the image was decoded again")
    )
    assert model.predict([prepared_image], "thumbnails") == expected
