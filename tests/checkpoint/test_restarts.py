"""Real processes that are killed, restarted and joined."""

import signal

import grain
import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    assert_close,
    finish,
    full_batch,
    make_batch,
    make_params,
    micro_step,
    momentum,
    start_python,
)

import optax_accum as oa
from benchmarks.loopback import free_port
from optax_accum.checkpoint import Checkpointer
from optax_accum.history import History

pytestmark = pytest.mark.slow
PROGRAMS = ROOT / "tests/programs"


def test_a_run_killed_again_and_again_ends_bit_identical(tmp_path):
    def train(name, *kill):
        process = start_python(PROGRAMS / "train.py", tmp_path / name, *kill)
        lines = finish(process, -signal.SIGKILL if kill else 0).splitlines()
        return dict(line.split() for line in lines)

    # Windows have three microbatches. The fifth overflows, and the sixth is the skip.
    kills = [(1, "after"), (2, "after"), (3, "after"), (5, "after"), (6, "after")]
    kills += [(8, "mid-save"), (11, "at once")]
    starts = [int(train("killed", *kill)["start"]) for kill in kills]
    killed, calm = train("killed"), train("calm")
    assert starts[:6] == [0, 1, 2, 3, 5, 6]
    assert starts[6] in (7, 8)
    assert int(killed["start"]) >= 10
    assert (killed["digest"], killed["skips"]) == (calm["digest"], "1")
    assert sorted(path.name for path in (tmp_path / "killed").iterdir()) == ["11", "12"]


def test_two_processes_save_and_go_on_and_one_takes_over(tmp_path):
    port = free_port()
    pair = [
        start_python(PROGRAMS / "two_processes.py", port, i, tmp_path, devices=2) for i in (0, 1)
    ]
    try:
        assert [finish(process).splitlines()[-1] for process in pair] == ["done"] * 2
    finally:
        for process in pair:
            process.kill()

    tx, start = oa.accumulate(momentum(), 2), make_params()
    parts = [make_batch(4, seed, lengths=[9, 1, 2, 0]) for seed in range(4)]
    batches = [jax.tree.map(lambda *x: np.concatenate(x), *parts[i : i + 2]) for i in (0, 2)]
    target = {"run": (start, tx.init(start)), "own": {"name": ""}, "history": History()}
    for kind in ("shard_map", "fsdp", "pmap"):
        checkpointer = Checkpointer(tmp_path / kind)
        restored = checkpointer.restore(target, partial=True)
        params, _ = jax.jit(micro_step(tx))(*restored["run"], parts[3])
        assert_close(params, full_batch(momentum(), start, batches), start=start)
        assert (restored["own"]["name"], len(restored["history"])) == ("host 7", 1)
    with pytest.raises(ValueError, match="make a new one"):
        checkpointer.restore({"own": {"data": iter(grain.MapDataset.range(9))}}, partial=True)


def test_a_program_that_ends_without_closing_keeps_its_last_save(tmp_path):
    code = "import sys, numpy; from optax_accum.checkpoint import Checkpointer; "
    code += "Checkpointer(sys.argv[1]).save(1, [numpy.random.rand(2**21)])"
    finish(start_python("-c", code, tmp_path))
    assert Checkpointer(tmp_path).restore([np.zeros(2**21)])[0].any()


def on_a_disk_of_10_mib(folder, script):
    """Runs a shell script with a small disk at `folder`, which no other process sees."""
    mount = f'mount -t tmpfs -o size=10m tmpfs "$1" && {script}'
    return start_python(before=["unshare", "-rm", "sh", "-c", mount, "sh", folder])


def test_kills_in_saving_and_pruning_never_block_a_disk_that_is_nearly_full(tmp_path):
    process = on_a_disk_of_10_mib(tmp_path, f'"$2" "{PROGRAMS / "small_disk.py"}" "$1"')
    *kills, last = finish(process).splitlines()
    assert len(kills) >= 12 and last == "done"
    assert {"draft", "pruning"} <= {word for line in kills for word in line.split()}


def test_a_save_that_fails_unheard_fails_the_program_and_loses_no_output(tmp_path):
    code = "import sys, numpy; from optax_accum.checkpoint import Checkpointer; "
    code += "log = open(1, chr(119), closefd=False); log.write(str(42)); "
    code += "Checkpointer(sys.argv[1]).save(1, [numpy.random.rand(2**21)])"
    script = f'"$2" -c "{code}" "$1" 2>&1; echo "status $? left [$(ls "$1")]"'
    output = finish(on_a_disk_of_10_mib(tmp_path, script))
    assert "No space left" in output and "42" in output
    assert "step 1 was not saved" in output and output.endswith("status 1 left []\n")


def test_a_real_preemption_is_saved_though_steps_rise_by_more_than_one(tmp_path):
    finish(start_python(PROGRAMS / "preempted.py", free_port(), tmp_path))
    (step,) = (int(path.name) for path in tmp_path.iterdir())
    assert step > 5000 and Checkpointer(tmp_path).restore([0]) == [step]
