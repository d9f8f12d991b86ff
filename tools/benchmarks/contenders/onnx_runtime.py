"""ONNX Runtime's WebGPU provider, with inputs and outputs kept on the device."""

import os
from contextlib import ExitStack
from functools import partial

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_webgpu as provider
from onnx import ValueInfoProto, helper, numpy_helper

from .. import workloads as w
from ..contender import MissingError, Prepared, UnsupportedError
from ..data import Array, Inputs
from ..device import PhysicalDevice
from .onnx_graphs import CONTRIB, Graph, graphs


class OnnxRuntime:
    def __init__(self, device: PhysicalDevice) -> None:
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        ort.register_execution_provider_library("webgpu", provider.get_library_path())
        # Any entry will do: the provider picks its Vulkan device by itself.
        name = provider.get_ep_name()
        self.devices = [found for found in ort.get_ep_devices() if found.ep_name == name][:1]
        if not self.devices:
            raise MissingError(f"the WebGPU provider cannot use {device.name}")
        self.version = (
            f"ONNX Runtime {ort.__version__}, WebGPU provider {self.devices[0].ep_metadata['version']}; "
            "its times include a 4-byte read-back, its only way to wait for the device"
        )

    def prepare(
        self, workload: w.Workload, inputs: Inputs, copies: int, cleanup: ExitStack
    ) -> list[Prepared]:
        if copies:
            raise UnsupportedError("it is timed only by the call")
        return [self._bind(workload, graph) for graph in graphs(workload, inputs)]

    def _bind(self, workload: w.Workload, graph: Graph) -> Prepared:
        options = ort.SessionOptions()
        options.add_provider_for_devices(self.devices, {})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        # Idle CPU workers would spin, and take the cores from a software driver.
        options.intra_op_num_threads = 1
        session = ort.InferenceSession(_model(graph), options, enable_fallback=False)
        allocate = partial(session.create_ortvalue_from_shape_and_type, device_type="webgpu")

        binding = session.io_binding()
        values = {name: allocate(array.shape, array.dtype) for name, array in graph.inputs.items()}
        for name, array in graph.inputs.items():
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [values[name]])
            binding.bind_ortvalue_input(name, values[name])
        binding.bind_ortvalue_output("out", allocate(graph.out_shape, _out_dtype(graph)))
        for output, shared in graph.in_place.items():
            binding.bind_ortvalue_output(output, values[shared])

        def read(_: None) -> list[Array]:
            out = binding.copy_outputs_to_cpu()[0]
            return [workload.heads_first(out) if isinstance(workload, w.Attention) else out]

        # synchronize_outputs() returns while the device still works; a read queues behind that work.
        word = ort.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
        wait = partial(ort.copy_tensors, [allocate([1], np.float32)], [word])
        return Prepared(partial(session.run_with_iobinding, binding), wait, read, graph.note)


def _out_dtype(graph: Graph) -> np.dtype:
    return next(iter(graph.inputs.values())).dtype


def _declare(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _model(graph: Graph) -> bytes:
    inputs = [_declare(name, array.dtype, array.shape) for name, array in graph.inputs.items()]
    outputs = [_declare("out", _out_dtype(graph), graph.out_shape)]
    for name, shared in graph.in_place.items():
        outputs.append(_declare(name, graph.inputs[shared].dtype, graph.inputs[shared].shape))
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items()]
    return helper.make_model(
        helper.make_graph(graph.nodes, "benchmark", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)],
        ir_version=10,
    ).SerializeToString()
