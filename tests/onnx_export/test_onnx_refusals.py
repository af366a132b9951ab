"""What cannot be exported to ONNX says why, and other exports are as they were."""

import io
import re

import pytest
import torch

import pairkit as pk

pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
from onnx_graphs import Calls, exported

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

X = torch.arange(21.0).view(7, 3).sin()


def test_each_refusal_names_its_cause():
    posterior, messages = pk.gp_posterior(X, X[:, 0], pk.RBF(), 0.1), []
    cases = [
        ("no Cholesky", lambda x: pk.cdist(x, metric="mahalanobis", VI=torch.eye(3))),
        ("no Cholesky", posterior.predict),
        ("radius or random sampling", lambda x: pk.radius(x, r=1.0)),
        ("radius or random sampling", lambda x: pk.choice(5, 2)),
        ("a call with a Ragged", lambda x: pk.knn(pk.Ragged(x[None], lengths=[4]), k=1)),
        ("a permutation test", lambda x: pk.hsic_test(x, x)),
        ("dynamic number of rows", lambda x: pk.mmd2(x, x + 1)),
    ]

    def refused(x):
        for _, call in cases[:-1]:
            try:
                call(x)
            except NotImplementedError as error:
                messages.append(str(error))
        return cases[-1][1](x)

    # The exporter's second way of capturing must not hide the cause.
    with pytest.raises(torch.onnx.OnnxExporterError) as raised:
        exported(refused, X, rows="n")
    for (cause, _), message in zip(cases, [*messages, str(raised.value)], strict=True):
        assert re.search(f"pairkit cannot export .*{cause}", message)


def test_torch_export_keeps_the_operator_and_its_program_is_refused():
    program = torch.export.export(Calls(pk.cdist), ([X],))
    assert "pairkit.operation" in str(program.run_decompositions().graph)
    with pytest.raises(torch.onnx.OnnxExporterError, match="pass the original module"):
        torch.onnx.export(program, verbose=False)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("call", [pk.cdist, pk.RBF(), lambda x: pk.squareform(x[0]), lambda x: pk.condense(x[:3])])
def test_the_legacy_exporter_is_refused(call):
    with pytest.raises(NotImplementedError, match="dynamo=False"):
        torch.onnx.export(Calls(call), ([X],), io.BytesIO(), dynamo=False)
