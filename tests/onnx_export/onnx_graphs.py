"""Exports a function of tensors with `torch.onnx.export`, and runs the graph in onnxruntime."""

import onnxruntime
import torch


class Calls(torch.nn.Module):
    """`function` returns a dict of tensors. `held` is a module that it calls."""

    def __init__(self, function, held=None):
        super().__init__()
        self.function, self.held = function, held
        self.eval()

    def forward(self, tensors):
        return self.function(*tensors)


def exported(function, *examples, held=None, rows=None):
    """The same function, as onnxruntime computes it. `rows` names each tensor's first dimension, to leave it free."""
    shapes = None if rows is None else ([{0: name} for name in rows],)
    program = torch.onnx.export(Calls(function, held), (list(examples),), dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = list(function(*examples))

    def run(*tensors):
        feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), tensors, strict=True)}
        return dict(zip(names, map(torch.from_numpy, session.run(None, feed)), strict=True))

    return run
