"""onnxruntime's MatMulNBits as a backend. Each layer owns a session, which is a native object."""

from typing import Any

import torch

import qbackends
from qbackends import toolkit


class OnnxLinear(qbackends.QuantLinear):
    name = "onnxruntime"
    priority = -1

    @classmethod
    def decline(cls, spec: qbackends.LayerSpec) -> str | None:
        scheme = spec.scheme
        if spec.device.type != "cpu" or spec.dtype != torch.float32:
            return "it runs in float32 on a CPU; call model.float().cpu()"
        if scheme.bits != 4 or scheme.codebook or scheme.group_size not in (16, 32, 64, 128, 256):
            return "it takes int4 in groups of 16 to 256; use a scheme such as 'int4-g64'"
        if spec.in_features % scheme.group_size:
            return "it needs whole groups; use a group size that divides the layer's inputs"
        return None

    def __init__(self, weight: qbackends.QuantWeight, spec: qbackends.LayerSpec) -> None:
        """The buffers stay, for ``unpack``. The session copies them, so it holds no pointer."""
        import onnxruntime  # here, so that users of other backends do not pay for the import

        super().__init__(weight, spec)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.enable_cpu_mem_arena = False  # an arena would keep each layer's largest scratch
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        graph = _graph(weight).SerializeToString()
        self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.graph_bytes = len(graph)

    def matmul(self, x: torch.Tensor) -> torch.Tensor:
        (y,) = self.session.run(None, {"x": x.numpy()})
        return torch.from_numpy(y)

    def native_bytes(self) -> int:
        """The session keeps the serialized graph, and the weight in its own layout."""
        return 2 * self.graph_bytes


def _graph(weight: qbackends.QuantWeight) -> Any:
    from onnx import TensorProto, helper, numpy_helper

    inputs, outputs, groups = weight.in_features, weight.out_features, weight.scales.shape[1]
    tensors = {
        "codes": weight.packed.contiguous().view(torch.uint8).view(outputs, groups, -1),
        "scales": weight.scales.float(),
    }
    if weight.zeros is not None:
        tensors["zeros"] = toolkit.pack(weight.zeros, 4).view(torch.uint8)[:, : -(-groups // 2)]
    sizes = {"K": inputs, "N": outputs, "bits": 4, "block_size": inputs // groups}
    node = helper.make_node("MatMulNBits", ["x", *tensors], ["y"], domain="com.microsoft", **sizes)
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, inputs])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, outputs])],
        [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in tensors.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@qbackends.hookimpl
def qbackends_quant_linears() -> list[type[qbackends.QuantLinear]]:
    return [OnnxLinear]
