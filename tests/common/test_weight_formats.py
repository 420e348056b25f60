"""A new weight format is one class, whatever the layout of the checkpoint."""

import safetensors.torch
import torch
from torch.testing import assert_close

from splitserve.common.checkpoint import weight_formats
from splitserve.common.checkpoint.weight_formats import WeightFormat, read_weight_format
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.models.linear import ExpertLinear
from splitserve.common.models.loader import Loader
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.spec.topology import Partition
from splitserve.kernels.reference import TorchOps


class RowInt8(WeightFormat, frozen=True):
    @classmethod
    def is_declared(cls, key, details):
        return details.get("quant_method") == "row_int8"

    def read(self, stored, name, cuts):
        return stored(name, cuts, ["I8"]) * stored(f"{name}_scale", cuts[:-1], ["F32"])[..., None]


def test_a_new_format_finds_the_scales_of_stacked_experts(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_formats, "WEIGHT_FORMATS", [RowInt8])
    values, scales = torch.randint(-127, 128, (3, 8, 4), dtype=torch.int8), torch.rand(3, 8) / 127
    saved = {"mlp.experts.up_proj": values, "mlp.experts.up_proj_scale": scales}
    safetensors.torch.save_file(saved, file := tmp_path / "model.safetensors")
    weights, ops = Weights([file], lambda _: None), TorchOps()
    config = {"quantization_config": {"quant_method": "row_int8"}}
    weights.set_format((), read_weight_format(config))
    load = Loader(weights, ops, torch.float32, Partition(), Collectives(ops, Mesh()), context=1)

    experts = ExpertLinear(load.under("mlp.experts"), 3, {"up_proj": 8}, 4)
    weights.check_all_read("mlp.")
    x, ids = torch.randn(1, 4), torch.tensor([[0, 1, 2]], dtype=torch.int32)
    assert_close(experts.partial(x, ids, {}), values.float() @ x[0] * scales)
