"""Programs of a user's own: the conformance cases, through ONNX Runtime."""

import pytest
import torch

import vitops
from tests.support.runtimes import RUNTIMES, onnx_runtime
from vitops.testing import CASES
from vitops.testing._case import Case

QUICK = (
    "causal, separate keys",
    "fused, partial",
    "NaN in a neighbour, causal",
    "no segments",
    "q and k, grouped",
    "fused, soft cap and ALiBi",
    "grid bias, hidden keys",
)


class Calls(torch.nn.Module):
    def __init__(self, op, arguments):
        super().__init__()
        self.op, self.arguments = op, arguments

    def forward(self, *tensors):
        remaining = iter(tensors)
        return getattr(torch.ops.vitops, self.op)(
            *(next(remaining) if torch.is_tensor(x) else x for x in self.arguments)
        )


def runs():
    for case in CASES:
        if (
            type(case).__name__ in ("AttentionCase", "GridBiasCase", "RotaryCase")
            and not case.default_dtype
            and not case.inference_mode
        ):
            # ONNX has no tensor of bfloat16 that NumPy could hand it.
            if case.table_dtype != torch.bfloat16:
                yield pytest.param(
                    case, torch.float32, id=case.name, marks=() if case.name in QUICK else pytest.mark.slow
                )
            if case.name in (*QUICK, "scores past float16", "outliers"):
                yield pytest.param(case, torch.float16, id=f"{case.name}, float16", marks=pytest.mark.slow)


@pytest.mark.parametrize(("case", "dtype"), list(runs()))
def test_conformance(case, dtype, tmp_path, monkeypatch):
    arguments = case.arguments(dtype)
    tensors = tuple(x.contiguous().clone() for x in arguments if torch.is_tensor(x))
    vitops.export_onnx(torch.export.export(Calls(case.op, arguments), tensors), tmp_path / "op.onnx")
    model = onnx_runtime(tmp_path / "op.onnx")

    def call(self, arguments):
        outputs = model(*(x.contiguous() for x in arguments if torch.is_tensor(x))).values()
        return dict(zip(self._output_names(), outputs, strict=True))

    monkeypatch.setattr(Case, "_call", call)
    case.check(None, dtype)


class Own(torch.nn.Module):
    def forward(self, x, offsets):
        return {"mixed": vitops.varlen_attention(x, x, x, offsets, window=(700, 3))}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_program_of_any_size(runtime, tmp_path):
    example, free = (torch.randn(9, 2, 8), torch.tensor([0, 4, 9])), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Own(), example, dynamic_shapes=(free, free))
    code = program.graph_module.code
    vitops.export_onnx(program, tmp_path / "own.onnx")
    assert program.graph_module.code == code
    model, x = runtime(tmp_path / "own.onnx"), torch.randn(1500, 2, 8)
    for offsets in ([0, 1500], [0, 0, 1200, 1201, 1201, 1400], list(range(1501))):
        with vitops.use_backend("reference"):
            expected = Own()(x.double(), torch.tensor(offsets))["mixed"]
        torch.testing.assert_close(model(x, torch.tensor(offsets))["mixed"], expected.float())
    for offsets in ([1, 1500], [0, 900, 800, 1500], [0, 1501]):
        with pytest.raises(Exception, match="cu_seqlens must rise"):
            model(x, torch.tensor(offsets))


class Biased(torch.nn.Module):
    def forward(self, x, rows, columns, slopes, offsets):
        return {
            "grid": vitops.grid_bias_attention(x, x, x, rows, columns, offsets),
            "capped": vitops.varlen_attention(x, x, x, offsets, softcap=2.0, alibi_slopes=slopes),
        }


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_changed_scores_of_any_size(runtime, tmp_path):
    def inputs(tokens, offsets):
        floats = torch.randn(tokens, 2, 8), torch.randn(tokens, 2, 30), torch.randn(tokens, 2, 41)
        return *floats, torch.rand(len(offsets) - 1, 2) / 50, torch.tensor(offsets)

    free = ({0: torch.export.Dim.DYNAMIC},) * 5
    vitops.export_onnx(torch.export.export(Biased(), inputs(9, [0, 4, 9]), dynamic_shapes=free), tmp_path / "own.onnx")
    model, arguments = runtime(tmp_path / "own.onnx"), inputs(1500, [0, 0, 1230, 1231, 1400])
    x, rows, columns, slopes, offsets = arguments
    rows[3], columns[7, :, 1:] = -torch.inf, -torch.inf
    with vitops.use_backend("reference"):
        expected = Biased()(x.double(), rows.double(), columns.double(), slopes, offsets)
    torch.testing.assert_close(dict(model(*arguments)), expected, check_dtype=False, atol=1e-5, rtol=1e-5)
    with pytest.raises(Exception, match="at most as many tokens"):
        model(*inputs(1500, [0, 1231, 1500]))


def test_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("vitops.integrations.onnx.files._MAX_INNER_BYTES", 1000)
    (tmp_path / "a[1].onnx.0123abcd.data").write_text("of the older file")
    (tmp_path / "a[1].onnx.data").write_text("someone else's")
    model, x = torch.nn.Linear(48, 48).eval(), torch.randn(3, 48)
    vitops.export_onnx(torch.export.export(model, (x,)), tmp_path / "a[1].onnx")
    assert len(list(tmp_path.iterdir())) == 3
    assert not (tmp_path / "a[1].onnx.0123abcd.data").exists()
    torch.testing.assert_close(*onnx_runtime(tmp_path / "a[1].onnx")(x).values(), model(x))


def test_linear(tmp_path):
    x, weight, residual = torch.randn(3, 8, 8)
    program = torch.export.export(Calls("linear", (x, weight, None, "silu", residual)), (x, weight, residual))
    vitops.export_onnx(program, tmp_path / "op.onnx")
    (out,) = onnx_runtime(tmp_path / "op.onnx")(x, weight, residual).values()
    torch.testing.assert_close(out, torch.nn.functional.silu(x @ weight.T) + residual)


def test_a_backward_op_is_refused(tmp_path):
    x, (cos, sin) = torch.randn(3, 2, 8), torch.randn(2, 3, 4)
    program = torch.export.export(Calls("rotary_backward", (x, None, cos, sin)), (x, cos, sin))
    with pytest.raises(ValueError, match=r"calls vitops\.rotary_backward.* no form in ONNX"):
        vitops.export_onnx(program, tmp_path / "op.onnx")
