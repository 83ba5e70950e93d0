"""The oneDNN linear layers."""

import pytest
import torch
from fixtures.precisions import compute_relative_error, requires_int8

from sprompts.hardware.device import select_hardware
from sprompts.hardware.linear import PackedLinear


@requires_int8
@pytest.mark.parametrize(("token_count", "width"), [(1, 768), (3, 67), (300, 3072)])
def test_int8_multiplication_of_maximal_values_does_not_overflow(token_count, width):
    # Clamping makes many adjacent weights both equal to the maximum of their row.
    weight = torch.randn(width, width, generator=torch.Generator().manual_seed(0)).clamp(-1, 1)
    x = torch.ones(token_count, width, requires_grad=True)
    output = select_hardware("cpu", "int8").create_linear(weight, torch.zeros(width))(x)
    output.sum().backward()
    assert compute_relative_error(output.detach(), x.detach() @ weight.T) < 0.02
    assert compute_relative_error(x.grad, torch.ones(token_count, width) @ weight) < 0.02


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_packed_layer_matches_the_plain_output_and_gradient():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(24, 16, generator=generator)
    bias = torch.randn(24, generator=generator)
    x = torch.randn(5, 16, generator=generator).requires_grad_()
    layer = PackedLinear(weight, bias)
    with torch.inference_mode():
        layer(x.detach())  # A weight that was packed during a prediction must also work in training.
    output = layer(x)
    output.sum().backward()
    torch.testing.assert_close(output, x @ weight.T + bias)
    torch.testing.assert_close(x.grad, torch.ones(5, 24) @ weight)
