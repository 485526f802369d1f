"""All that a user's program may rely on, beside the schemas. A line may gain options with defaults, and nothing else."""

import inspect
import re

import pytest

import vitops
from tests.support.docs import ROOT
from vitops import testing
from vitops.cli import make_parser
from vitops.kernels import calls
from vitops.kernels.choice import registry
from vitops.kernels.choice.explain import Explanation

expecttest = pytest.importorskip("expecttest")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return function.__name__ + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def public(names):
    return " ".join(sorted({name for name in names if not name.startswith("_")}))


def test_functions():
    assert testing.__all__ == ["CASES", "opcheck"]
    functions = [
        *(getattr(vitops, name) for name in vitops.__all__ if name not in ("compat", "testing")),
        testing.opcheck,
        testing.CASES[0].check,
    ]
    expecttest.assert_expected_inline(
        "\n".join(map(signature, functions)),
        """\
axial_tables(positions, head_size, *, theta=10000.0)
cached_attention(q, k_cache, v_cache, lengths, starts=None, *, scale=None, window=None, softcap=None, causal=False)
compile(tower, **options)
dequantize(model)
describe(model)
disable()
enable(compile=False, int8=False)
explain(function, /, *args, **kwargs)
export(tower)
export_onnx(tower, path, *, connector=False)
grid_bias_attention(q, k, v, row_bias, column_bias, cu_seqlens, *, scale=None)
linear(x, weight, bias=None, *, activation=None, residual=None)
mrope_tables(positions, rotary_size, sections, *, theta=10000.0, interleaved_sections=False)
patch(model, *, attention_only=False)
quantize(model, *, samples=None, max_error=None, decoders=False)
register_attention()
register_backend(name, *, attention=None, rotary_attention=None, attention_backward=None, rotary=None, unavailable=None, declines=None, priority=100, head_size=None, host_lengths=False, contiguous=False, full_width_tables=False, features=())
rotary(x, cos, sin, *, interleaved=False)
rotary_attention(q, k, v, cos, sin, cu_seqlens, *, interleaved=False, max_seqlen=None, scale=None, causal=False, window=None, return_lse=False, softcap=None, alibi_slopes=None)
rotary_qk(q, k, cos, sin, *, interleaved=False)
split(model, *, max_patches=None, group=None)
unpatch(model)
use_backend(name)
varlen_attention(q, k, v, cu_seqlens, cu_seqlens_k=None, *, max_seqlen=None, scale=None, causal=False, window=None, return_lse=False, softcap=None, alibi_slopes=None)
opcheck(op, args, kwargs=None)
check(backend, dtype, device='cpu', *, backward=False)""",
    )


def test_nothing_else_is_in_reach():
    private_packages = {"cli", "integrations", "kernels", "meta", "ops"}
    assert public(set(vars(vitops)) - private_packages) == public(vitops.__all__)
    assert public(vars(testing)) == public(testing.__all__)
    assert public(vars(vitops.compat)) == public(vitops.compat.__all__)  # whose signatures are flash-attn's


def test_objects_that_users_are_handed():
    classes = calls.AttentionCall, calls.RotaryAttentionCall, calls.AttentionBackwardCall, calls.RotaryCall, Explanation
    lines = [f"{each.__name__}: {public([*dir(each), *each.__dataclass_fields__])}" for each in classes]
    expecttest.assert_expected_inline(
        "\n".join(lines),
        """\
AttentionCall: alibi_slopes column_bias cu_seqlens cu_seqlens_k device dtype k kernel lengths lengths_k max_seqlen q row_bias scale softcap v window
RotaryAttentionCall: alibi_slopes column_bias cos cu_seqlens cu_seqlens_k device dtype interleaved k kernel lengths lengths_k max_seqlen q row_bias scale sin softcap v window
AttentionBackwardCall: alibi_slopes column_bias cu_seqlens cu_seqlens_k device dtype grad_lse grad_out k kernel lengths lengths_k lse max_seqlen out q row_bias scale softcap v window
RotaryCall: cos device dtype interleaved inverse kernel sin xs
Explanation: backend reasons""",
    )


def test_commands():
    (commands,) = (action.choices for action in make_parser()._actions if action.dest == "command")
    lines = [f"{name}: {public(command._option_string_actions)}" for name, command in commands.items()]
    expecttest.assert_expected_inline(
        "\n".join(lines),
        """\
demo: --device --dtype --help --int8 --max-tokens --model --prompt -h
info: --help -h
check: --backend --case --device --dtype --help --jobs -h
opcheck: --device --dtype --help --op -h
bench: --backend --depth --device --dtype --head-size --help --json --patches --peer --rankings --runs --threads --work --workload -h
tune: --device --dtype --head-size --help --patches --threads --tries -h
describe: --help -h
run: --compile --help --int8 -h -m""",
    )


def test_backends_and_variables():
    assert {"cpu", "cudnn", "flash_attn", "reference", "sdpa", "torch_flash", "triton"} <= set(registry._backends)
    source = "".join(path.read_text() for path in ROOT.glob("vitops/**/*.py"))
    assert public(re.findall(r"VITOPS_\w+", source)) == "VITOPS_CACHE VITOPS_CPU_ISA VITOPS_VLLM"
