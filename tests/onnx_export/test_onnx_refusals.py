"""What cannot be exported to ONNX says why, and other exports are as they were."""

import io
import re
from concurrent.futures import ThreadPoolExecutor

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
    padded = pk.Ragged(X[None], lengths=[4])
    cases = [
        ("no Cholesky", lambda x: pk.cdist(x, metric="mahalanobis", VI=torch.eye(3))),
        ("no Cholesky", posterior.predict),
        ("radius or random sampling", lambda x: pk.radius(x, r=1.0)),
        ("radius or random sampling", lambda x: pk.choice(5, 2)),
        ("a Ragged", lambda x: pk.Ragged(x, batch=x[:, 0].long())),
        ("a call with a Ragged", lambda x: pk.knn(padded, x)),
        ("grouped_mmd2", lambda x: pk.grouped_mmd2(x, x[:, 0] > 0, pk.RBF())),
        ("other than uint8", lambda x: pk.cdist(x.int(), metric="bit_hamming")),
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


def test_another_thread_computes_as_usual_during_an_export():
    def calls():
        x = X.clone().requires_grad_()
        gradient = torch.autograd.grad(pk.mmd2(x, X + 1, pk.RBF()), x)
        return gradient, pk.radius(X, r=1.0).indices, pk.cdist(X, metric="mahalanobis", VI=torch.eye(3))

    def meanwhile(x):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(calls).result())
        return x + 1

    found = []
    torch.onnx.export(Calls(meanwhile), ([X],), verbose=False)
    torch.testing.assert_close(found[0], calls())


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
