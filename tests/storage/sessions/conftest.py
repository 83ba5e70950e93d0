import itertools
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save


@pytest.fixture
def make_exportable_session(make_session):
    """A function that returns a session with valid safetensors content, which differs on each call."""
    counter = itertools.count()

    def create_session(domain):
        content = save({"value": np.array([next(counter)])})
        return replace(make_session(domain), tensors=content, statistics=content)

    return create_session
