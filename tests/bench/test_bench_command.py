import json
from importlib.util import find_spec
from math import nan
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend

import vitops
from vitops.cli import main
from vitops.cli.bench import jobs, machine, meters, peers, rankings, results, workloads
from vitops.cli.bench.peers import pytorch
from vitops.cli.bench.peers.peer import Peer
from vitops.cli.bench.race import Race
from vitops.kernels import reference
from vitops.kernels.choice import registry
from vitops.kernels.choice.tuning_format import Shape

CPU = torch.device("cpu")
SMALL = "--device cpu --patches 100 --runs 2"


@pytest.fixture(autouse=True)
def quick_and_isolated(monkeypatch):
    monkeypatch.setattr(machine, "_COPY_BYTES", 1 << 20)
    monkeypatch.setattr(machine.peak, "peak_flops", lambda dtype: 1e11)
    monkeypatch.setattr(registry, "_backends", dict(registry._backends))
    monkeypatch.setenv("COLUMNS", "200")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def bench(tmp_path, capsys):
    def run(options):
        status = main(["bench", *f"{SMALL} {options}".split(), "--json", str(tmp_path / "run.json")])
        return status, results.load(tmp_path / "run.json"), capsys.readouterr().out

    return run


def statuses(result):
    return {entry.name: entry.status for entry in result.entries}


def test_default_plan_on_a_cpu(bench):
    status, run, output = bench("--peer sdpa-loop")
    assert (status, run.machine.threads) == (0, 1)
    assert [jobs.Job(each.work, each.workload, each.dtype, each.head_size) for each in run.results] == list(
        jobs._CPU_PLAN
    )
    for result in run.results:
        assert set(statuses(result).values()) == {"timed"}
        assert ("sdpa-loop" in statuses(result)) == (result.work != "memory")
        assert 0 < result.timed("vitops").error < 0.01
    ours, loop = run.results[0].entries
    assert f"{loop.seconds / ours.seconds:.2f}\n" in output


def test_operations_and_bytes_are_counted(bench):
    _, run, _ = bench("--work forward --work backward --work training --work fused --workload video --peer sdpa-loop")
    tokens, forward = 3 * 32, 4 * 16 * 80 * 3 * 32**2
    assert workloads.scaled([(3, 26, 40)], 100) == [(3, 4, 8)]
    assert [result.flops for result in run.results] == [forward, 2.5 * forward, 3.5 * forward, forward]
    tensor, tables = tokens * 16 * 80 * 2, 2 * tokens * 40 * 4
    assert [result.bytes for result in run.results] == [4 * tensor, 8 * tensor, 12 * tensor, 4 * tensor + tables]


def test_windows_are_those_of_a_real_page():
    pack = workloads.pack("windows", 1, 4, torch.float32, CPU, None)
    _, offsets = torch.ops.vitops.grid_windows(torch.tensor([[1, 102, 78]]), 102 * 78, 2, 4)
    assert pack.offsets.tolist() == offsets.unique().tolist()
    assert set(pack.lengths) == {64, 48, 36}


def test_every_target_on_a_gpu_has_a_job():
    planned = jobs.plan(torch.device("cuda"), None, None, None, None)
    for size in (72, 80):
        for work, workload in (("forward", "video"), ("forward", "page"), ("fused", "windows"), ("backward", "video")):
            assert jobs.Job(work, workload, "bfloat16", size) in planned
    assert jobs.Job("tower", "page") in planned
    assert workloads.lengths_of(workloads.GPU_GRIDS["video"][0], windowed=False) == [2304] * 4


def test_gpu_peers_of_pytorch_compute_attention(bench, monkeypatch):
    monkeypatch.setattr(pytorch, "SDPBackend", mock.Mock(CUDNN_ATTENTION=SDPBackend.FLASH_ATTENTION))
    _, run, _ = bench("--work backward --work fused --workload windows --peer sdpa-masked --peer cudnn")
    for result in run.results:
        assert statuses(result) == dict.fromkeys(["vitops", "sdpa-masked", "cudnn"], "timed")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openvino", "onnxruntime", "zentorch", "flex"])
def test_optional_peers_in_every_setting(bench, monkeypatch, name):
    if name != "flex" and find_spec(name) is None:
        pytest.skip("`make test-peers` installs it")
    peer = peers.PEERS[name]
    options = "" if name == "flex" else "--work forward --work fused --dtype bfloat16 --dtype float32"
    for setting, prepare in peer.settings.items():
        monkeypatch.setitem(peers.PEERS, name, Peer({setting: prepare}, ("cpu",), peer.load))
        _, run, output = bench(f"--workload windows --peer {name} {options}")
        assert all(result.timed(name) for result in run.results), output


@pytest.mark.parametrize("work", ["forward", "backward", "memory"])
@pytest.mark.parametrize("fault", [lambda x: x * 1.05, lambda x: x.index_fill(1, torch.tensor(x.shape[1] // 2), nan)])
def test_wrong_results_are_never_timed(bench, work, fault):
    vitops.register_backend(
        "faulty",
        attention=lambda call: (fault(reference.attention(call)[0]), reference.attention(call)[1]),
        attention_backward=lambda call: [fault(x) for x in reference.attention_backward(call)],
        priority=-1,
    )
    status, run, output = bench(f"--work {work} --workload mixed --backend faulty --peer sdpa-loop")
    entry = run.results[0].entries[1]
    assert (status, entry.name, entry.status, entry.seconds) == (1, "vitops faulty", "failed", 0)
    assert "vitops faulty, failed: wrong: its error is" in output


def test_failing_peer_is_reported_and_stops_nothing(bench, monkeypatch):
    def broken(pack):
        raise OSError("no [/kernel]")

    monkeypatch.setitem(peers.PEERS, "flex", Peer({"": broken}, ()))
    monkeypatch.setitem(peers.PEERS, "zentorch", Peer(pytorch.LOOP.settings, (), has_backward=False))
    status, run, output = bench("--work training --workload mixed --peer flex --peer zentorch")
    assert (status, statuses(run.results[0])) == (0, {"vitops": "timed", "flex": "failed", "zentorch": "skipped"})
    assert "flex, failed: OSError: no [/kernel]" in output


def test_fastest_right_setting_counts(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(meters, "perf_counter", lambda: clock[0])

    def setting(seconds, value):
        def work():
            clock[0] += seconds
            return [torch.tensor(value)]

        return lambda: work

    settings = {"slow": setting(0.5, 0.0), "wrong": setting(0.125, 1.0), "fast": setting(0.25, 0.0)}
    race = Race(CPU, lambda results: results[0].item(), 0.1, max_runs=50)
    peer, very_slow = race.run({"peer": settings, "very slow": {"": setting(8.0, 0.0)}})
    assert (peer.note, peer.seconds, peer.runs) == ("fast", 0.25, 8)
    assert (very_slow.seconds, very_slow.runs) == (8.0, 1)


def test_memory_counts_scratch_and_not_outputs():
    def work():
        scratch = torch.ones(10_000_000)
        return [scratch[:2_000_000].clone()]

    (entry,) = Race(CPU, lambda results: 0, 1, max_runs=1).run({"ours": {"": lambda: work}})
    if entry.memory_bytes is None:
        pytest.skip("this system does not report peak resident memory")
    assert entry.memory_bytes == pytest.approx(40e6, abs=4e6)


def test_gpu_clock_brackets_the_call_alone(monkeypatch):
    log = mock.Mock()
    log.start.elapsed_time.return_value = 2.5
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock(side_effect=[log.start, log.end]))
    monkeypatch.setattr(torch.cuda, "_sleep", log.sleep)
    monkeypatch.setattr(meters, "_CACHE_BYTES", 1)
    assert meters.gpu_seconds(log.work, CPU) == 0.0025
    order = ["sleep", "start.record", "work", "end.record", "end.synchronize", "start.elapsed_time"]
    assert [name for name, *_ in log.mock_calls] == order


def test_rankings_are_printed(bench):
    _, run, output = bench(
        "--workload mixed --workload page --backend sdpa --backend reference --peer sdpa-loop --rankings"
    )
    shape = Shape("cpu", "attention", "bfloat16", 80, "short")
    printed = eval("{" + output.partition("such rows:")[2] + "}", {"Shape": Shape})
    assert printed == rankings.of("cpu", run.results)
    for result, seconds in zip(run.results, [(1, 2), (5, 3)], strict=True):
        result.timed("vitops sdpa").seconds, result.timed("vitops reference").seconds = seconds
    assert rankings.of("cpu", run.results) == {shape: ("reference", "sdpa")}


def test_tower_is_checked_against_the_stock_one(bench, monkeypatch):
    pytest.importorskip("transformers")
    from vitops.cli.towers import tiny_tower

    monkeypatch.setattr("vitops.cli.towers.random_tower", lambda depth, dtype, device: tiny_tower(device).to(dtype))
    monkeypatch.setattr(vitops, "compile", vitops.patch)  # Inductor is slow
    status, run, output = bench("--work tower --work tower-training --dtype float32 --depth 2 --peer sdpa-loop")
    assert (status, statuses(run.results[1])) == (0, {"vitops": "timed", "stock sdpa": "timed"})
    is_cpu = run.machine.architecture == "cpu"
    in_int8 = ["vitops int8", *(["torchao int8"] if find_spec("torchao") else [])] if is_cpu else []
    assert statuses(run.results[0]) == statuses(run.results[1]) | dict.fromkeys(in_int8, "timed")
    if is_cpu:
        error = run.results[0].timed("vitops int8").error
        assert 1e-3 < error < 0.1
        assert f"{error:.1%}" in output
    assert "2 layers, random weights" in output
    vitops.register_backend("faulty", attention=lambda call: [x * 1.1 for x in reference.attention(call)])
    status, run, _ = bench("--work tower --dtype float32 --depth 2 --peer sdpa-loop")
    assert (status, statuses(run.results[0])["vitops"]) == (1, "failed")


def test_a_video_shows_time_and_memory_split_and_whole(bench, monkeypatch):
    towers = pytest.importorskip("vitops.cli.towers")
    monkeypatch.setattr(towers, "random_tower", lambda depth, dtype, device: towers.tiny_tower())
    monkeypatch.setattr(vitops, "compile", vitops.patch)  # Inductor is slow.
    status, run, output = bench("--work tower-video --dtype float32 --patches 2000 --peer sdpa-loop")
    (result,) = run.results
    assert (status, statuses(result)) == (0, dict.fromkeys(["stock sdpa", "vitops", "vitops unsplit"], "timed"))
    assert "2,048 patches" in output
    assert all(each.memory_bytes is not None for each in result.entries)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backend nope", "unknown backend 'nope'"),
        ("--work fused --head-size 6", "multiple of 4, got 6"),
        ("--json no/such/folder/run.json", "No such file or directory"),
        ("--peer flex", "peer flex cannot be loaded: no libflex"),
    ],
)
def test_bad_options_fail_before_any_timing(capsys, monkeypatch, options, message):
    monkeypatch.setitem(peers.PEERS, "flex", Peer({}, (), mock.Mock(side_effect=ImportError("no libflex"))))
    assert main(["bench", *options.split()]) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert captured.out == ""


def test_a_size_past_the_limit_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--patches", str(10**12)])
    assert "--patches: must be a whole number from 1 to 1,000,000" in capsys.readouterr().err


def test_other_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="has format 2, and this version reads format 1"):
        results.load(tmp_path / "run.json")
