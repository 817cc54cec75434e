"""Export the trained network as the ONNX file that the package ships.

Usage: python -m training.export WEIGHTS.pt OUT.onnx
"""

from pathlib import Path

import cyclopts
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from seethru._fusion.candidates import CANDIDATE_COUNT, FUSION_MODES
from training.network import FusionMaps, FusionNetwork

_HALF_PRECISION_SUFFIX = ".half"


def export_network(weights: Path, out: Path) -> None:
    """Write the network for any height and width that are multiples of 16.

    Args:
        weights: A checkpoint from training.
        out: The ONNX file. The package's is src/seethru/_fusion/blend.onnx.
    """
    network = FusionNetwork().eval()
    network.load_state_dict(load_weights(weights))
    example_inputs = torch.rand(1, CANDIDATE_COUNT, 3, 96, 128), torch.eye(len(FUSION_MODES))[:1]
    # seethru._fusion.network refers to the inputs and outputs by these names.
    output_axes = {name: {2: "height", 3: "width"} for name in FusionMaps._fields}
    torch.onnx.export(
        network,
        example_inputs,
        out,
        opset_version=17,
        dynamo=False,
        input_names=["light", "kind"],
        output_names=list(FusionMaps._fields),
        dynamic_axes=output_axes | {"light": {3: "height", 4: "width"}},
    )
    # Weights are stored at half precision, which halves the file size; the arithmetic stays in float32.
    model = onnx.load(out)
    for tensor in model.graph.initializer:
        if (name := tensor.name) in network.state_dict():
            half_values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(half_values, name + _HALF_PRECISION_SUFFIX))
            model.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
    onnx.save(model, out)


def load_weights(path: Path) -> dict[str, torch.Tensor]:
    """Load a state dict from a checkpoint or an exported ONNX file, so that training can resume from either."""
    if path.suffix != ".onnx":
        return dict(torch.load(path, map_location="cpu"))
    return {
        tensor.name.removesuffix(_HALF_PRECISION_SUFFIX): torch.tensor(
            numpy_helper.to_array(tensor), dtype=torch.float32
        )
        for tensor in onnx.load(path).graph.initializer
        if tensor.name.endswith(_HALF_PRECISION_SUFFIX)
    }


if __name__ == "__main__":
    cyclopts.run(export_network)
