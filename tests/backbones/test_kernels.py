import pytest
import torch
import torch.nn.functional as F

from ccdd.backbones import head
from ccdd.backbones.kernels import attend, fast_float32

PADDED = (torch.arange(6) < torch.tensor([[6], [3]]))[:, None, None]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"mask": PADDED}])
def test_training_in_bf16_on_a_cpu_follows_torchs_kernel_in_float32(options, monkeypatch):
    *inputs, upstream = torch.randn(4, 2, 3, 6, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    narrow, wide = ([part.to(dtype).requires_grad_() for part in inputs] for dtype in (torch.bfloat16, torch.float32))
    wanted = F.scaled_dot_product_attention(*wide, options.get("mask"), is_causal="is_causal" in options)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    ours = attend(*narrow, **options)
    gradients = torch.autograd.grad(ours, narrow, upstream), torch.autograd.grad(wanted, wide, upstream.float())
    torch.testing.assert_close((ours, gradients[0]), (wanted, gradients[1]), atol=0.03, rtol=0.02, check_dtype=False)


def test_a_row_of_padding_alone_stays_finite():
    states = torch.ones(1, 1, 2, 8, dtype=torch.bfloat16, requires_grad=True)
    attend(states, states, states, torch.zeros(1, 1, 1, 2, dtype=torch.bool)).sum().backward()
    assert states.grad.isfinite().all()


def test_sampling_in_bf16_keeps_the_bits_of_torchs_kernel():
    inputs = torch.randn(3, 2, 4, 6, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(attend(*inputs, PADDED), F.scaled_dot_product_attention(*inputs, PADDED))


def test_fast_float32_loses_no_precision_and_leaves_torchs_setting_as_it_was():
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(KeyError), fast_float32(torch.device("cpu"), 256):
        product = left @ right
        raise KeyError
    torch.testing.assert_close(product.double(), left.double() @ right.double(), atol=1e-4, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_a_frozen_head_gives_the_same_logits_a_slab_at_a_time():
    layer, random = head.VocabularyHead(8, 5000, 7), torch.Generator().manual_seed(0)
    layer.weight.data.normal_(generator=random)
    hidden = torch.randn(40, 8, generator=random)
    with torch.autocast("cpu", torch.bfloat16):
        ((_, whole),) = layer.logits(hidden, rounded=True)
        layer.requires_grad_(False)
        ((_, in_slabs),) = layer.logits(hidden, rounded=True)
    torch.testing.assert_close(in_slabs, whole)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"mask": PADDED}])
def test_wide_attention_in_float32_follows_torchs_kernel(options):
    inputs = torch.randn(3, 2, 4, 6, 64, generator=torch.Generator().manual_seed(0))
    wanted = F.scaled_dot_product_attention(*inputs, options.get("mask"), is_causal="is_causal" in options)
    torch.testing.assert_close(attend(*inputs, **options), wanted)
