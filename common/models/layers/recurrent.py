"""What the recurrent mixers share: their states, and their convolution's weights."""

from torch import Tensor

from splitserve.common.models.loader import Loader, Rows
from splitserve.common.spec.model import CONV_BC, CONV_X, SSM
from splitserve.kernels.ops import Pages, RecurrentState


def recurrent_state(states: dict[str, Pages], head_dim: int) -> RecurrentState:
    """A slot is a block of one token."""
    conv_x = states[CONV_X].data[:, :, 0, 0]
    if SSM not in states:
        return RecurrentState.of_conv(conv_x, head_dim)
    ssm, conv_bc = states[SSM].data[:, :, 0, 0], states[CONV_BC].data[:, :, :, 0]
    return RecurrentState(ssm, conv_x, conv_bc, head_dim)


def load_conv(
    load: Loader, module: str, channels: Rows, taps: int, bias: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias, as `causal_conv` takes them."""
    weight = load.place(load.read({module: channels}, "weight", 1, taps)[:, 0].T)
    return weight, load.place(load.read({module: channels}, "bias")) if bias else None
