"""What the back ends share in storing `Quantised` matrices."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from splitserve.kernels.ops import PackedCodes, PackedStack
from splitserve.kernels.quantised import Factor, Quantised

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def empty_codes(
    like: Quantised,
    count: int,
    columns: int,
    room: Callable[[Tensor], Tensor],
    device: torch.device,
) -> PackedCodes:
    """`columns` may include padding. `room` allocates for all the rows that are like those."""

    def empty(factor: Factor) -> Factor:
        return Factor(room(factor.values.new_empty(0, -(-columns // factor.size))), factor.size)

    stack, sources = like.with_factors(empty), None
    if like.sources is not None:
        sources = torch.full((count, columns), -1, dtype=torch.int32, device=device)
    return PackedCodes(like.encoding, like.zero, columns, stack.scales, stack.offsets, sources)


def parts_to_store(
    stack: PackedStack, index: int, part: Quantised, codes: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Stores the sources. Pairs `codes` and each factor with its room in that matrix.

    Both come as integers, since torch cannot assign to some rows of every float dtype.
    """
    packed = stack.quantised
    assert packed is not None
    if packed.sources is not None:
        packed.sources[index, : part.codes.shape[1]] = torch.from_numpy(part.sources)
    targets = [stack.data, *(factor.values for factor in packed.factors)]
    for target, values in zip(targets, [codes, *(f.values for f in part.factors)], strict=True):
        bits = _INTEGERS[target.itemsize]
        yield target[index].view(bits), values.view(bits).to(target.device)
