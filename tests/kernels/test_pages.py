"""Quantisation, and copies between pages."""

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import Pages
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import DTYPES, SCALED_DTYPES, Cache, int32

reference = TorchOps()


def store(backend, rows, dtype):
    """The stored rows, their scales, and what reading them gives."""
    slots = torch.arange(len(rows), dtype=torch.int32)
    pages = Cache([len(rows)], 1, rows.shape[1], len(rows), dtype, planes=1).pages
    backend.copy_tokens(Pages(rows[None, None, None]), slots, pages, slots)
    read = torch.empty_like(rows)
    backend.copy_tokens(pages, slots, Pages(read[None, None, None]), slots)
    return pages.data[0, 0, 0], pages.scales[0, 0, 0], read


@pytest.mark.parametrize("dtype", SCALED_DTYPES)
def test_every_tie_is_quantised_to_the_even_neighbour(ops, dtype):
    exact = torch.arange(-127, 128, dtype=torch.int8).view(dtype).float()
    exact = exact[exact.isfinite()].sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * 1.00001, ties * 0.99999])[None]
    expected = (values.round() if dtype == torch.int8 else values).to(dtype).float()
    for backend in (ops, reference):
        stored, scales, read = store(backend, values / 8, dtype)
        assert scales.tolist() == [1 / 8]
        assert torch.equal(stored.float(), expected)
        assert torch.equal(read, expected / 8)


@pytest.mark.parametrize("dtype", SCALED_DTYPES)
def test_zero_tiny_huge_and_broken_rows(ops, dtype):
    sizes = [0, 1e-45, 1e-43, 3e-42, 1e-40, 1e-30, 1e37, 1, 1]
    rows = torch.randn(9, 21) * torch.tensor(sizes)[:, None]
    rows[7, 20], rows[8, 3] = -torch.inf, torch.nan
    stored, scales, read = store(ops, rows, dtype)
    expected_stored, expected_scales, expected_read = store(reference, rows, dtype)
    assert torch.equal(stored.view(torch.uint8), expected_stored.view(torch.uint8))
    assert_close(scales, expected_scales, atol=0, rtol=0, equal_nan=True)
    assert_close(read, expected_read, atol=0, rtol=0, equal_nan=True)
    assert not read[0].any()
    assert read[:7].isfinite().all()
    assert read[7:].isnan().all()


@pytest.mark.parametrize("source_dtype", DTYPES)
@pytest.mark.parametrize("target_dtype", DTYPES)
def test_a_copy_writes_the_same_bytes_as_the_reference(ops, source_dtype, target_dtype):
    source = Cache([150], 2, 37, block_size=24, dtype=source_dtype, planes=3)
    target = Cache([160], 2, 37, block_size=7, dtype=target_dtype, planes=3)
    source_slots, target_slots = (
        source.batch([(0, 0, 150)]).slots,
        target.batch([(0, 5, 155)]).slots,
    )
    rows = Pages(torch.randn(1, 2, 3, 150, 37) * torch.logspace(-6, 3, 150)[:, None])
    reference.copy_tokens(rows, int32(range(150)), source.pages, source_slots)
    source_slots[100:120] = source_slots[100:120].flip(0)
    target_slots[130:140] = target_slots[130:140].flip(0)
    target_slots[[0, 77, 78]] = -1

    twin, before = target.twin(), target.memory.clone()
    reference.copy_tokens(source.pages, source_slots, twin.pages, target_slots)
    ops.copy_tokens(source.pages, source_slots, target.pages, target_slots)
    assert torch.equal(target.memory, twin.memory)
    assert not torch.equal(target.memory, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_tie_of_a_16_bit_dtype_is_rounded_to_the_even_neighbour(ops, dtype):
    exact = torch.arange(1 << 15, dtype=torch.int16).view(dtype).float()
    exact = exact[exact.isfinite()]
    gaps = exact.diff()
    ties = exact + torch.cat([gaps, gaps[-1:]]) / 2  # the last rounds to infinity
    sizes = torch.cat([exact, ties, ties.nextafter(exact), ties.nextafter(2 * ties), 2 * exact])
    rows, slots = torch.stack([sizes, -sizes])[None, None, None], int32([0, 1])
    stored = torch.empty_like(rows, dtype=dtype)
    ops.copy_tokens(Pages(rows), slots, Pages(stored), slots)
    assert torch.equal(stored.view(torch.int16), rows.to(dtype).view(torch.int16))


@pytest.mark.parametrize("width", [128, 136], ids=["whole lines", "parts of lines"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_copy_large_enough_to_bypass_the_caches_is_exact(ops, dtype, width):
    source = Cache([300], 4, width, block_size=16, dtype=dtype, planes=8)
    target = Cache([310], 4, width, block_size=64, dtype=dtype, planes=8)
    origins, ends = source.batch([(0, 0, 300)]).slots, target.batch([(0, 3, 303)]).slots
    rows = Pages(torch.randn(1, 4, 8, 300, width))
    reference.copy_tokens(rows, int32(range(300)), source.pages, origins)
    twin = target.twin()
    reference.copy_tokens(source.pages, origins, twin.pages, ends)
    ops.copy_tokens(source.pages, origins, target.pages, ends)
    assert torch.equal(target.memory, twin.memory)


def test_pages_that_do_not_match_are_refused():
    ops, slots = load_ops("native", threads=1), int32([0])
    pages = Cache([4], 1, 8, block_size=4, dtype=torch.int8).pages
    with pytest.raises(ValueError, match="need scales"):
        ops.copy_tokens(pages, slots, Pages(pages.data), slots)
    with pytest.raises(ValueError, match="the same tokens, heads, planes and width"):
        ops.copy_tokens(pages, slots, Pages(torch.zeros(1, 1, 2, 4, 7)), slots)
