"""Multi-token-prediction (MTP) layers, which some checkpoints carry beside the model's own."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt

from splitserve.common.base.errors import StartupError
from splitserve.common.spec.families.base import DecoderConfig, spelled
from splitserve.common.spec.model import DraftSpec, ModelSpec, MtpSpec, without_first_position


class AppendedMtpConfig(DecoderConfig):
    """DeepSeek-V3's layout, which others adopted: each module is one more numbered layer."""

    num_nextn_predict_layers: NonNegativeInt = spelled(
        1, "num_nextn_predict_layers", "num_mtp_layers"
    )

    def mtp(self) -> MtpSpec | None:
        if not self.num_nextn_predict_layers:
            return None
        layer = f"{self.names.layers}.{self.num_hidden_layers}"
        return MtpSpec(
            layers=(self.layer(self.num_hidden_layers),),
            layers_module=self.names.layers,
            first_layer=self.num_hidden_layers,
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            final_norm=f"{layer}.shared_head.norm",
        )


def read_mtp_spec(_config: dict[str, Any], target: ModelSpec) -> DraftSpec:
    if (mtp := target.mtp) is None:
        raise StartupError(
            "this model's config.json declares no multi-token-prediction layers. "
            "Use ngram, draft:MODEL or eagle3:MODEL."
        )
    names = replace(
        target.names,
        layers=mtp.layers_module,
        first_layer=mtp.first_layer,
        final_norm=mtp.final_norm,
        final_connection=mtp.final_connection,
        aliases=(),  # the target has applied them
    )
    model = replace(target, layers=without_first_position(mtp.layers), names=names)
    return DraftSpec(model, target.vocab_size, hidden_state_layers=(len(target.layers),))
