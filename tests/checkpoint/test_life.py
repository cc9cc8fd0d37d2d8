"""A run's whole life in random order, against a dict of what should be on disk."""

import os
import warnings

import numpy as np
import pytest
from helpers import sweep

from optax_accum.checkpoint import Checkpointer

KEEP = 3
EVENTS = ["save"] * 4 + ["kill", "kill", "damage", "restart", "roll back", "user's file"]


class Killed(BaseException):
    """Like SIGKILL, it passes every handler of the package."""


def tree(value):
    return {"w": np.random.default_rng(value).normal(size=2000), "value": value}


def save_and_be_killed(path, step, value, moves, monkeypatch):
    """Stops a save after so many of its renames and removals. Returns whether it was stopped."""
    left = [moves]

    def counted(function):
        def move(*args, **kwargs):
            if "orbax-checkpoint-tmp" not in str(args[0]):  # Those are Orbax's own.
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
            return function(*args, **kwargs)

        return move

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "remove", "rmdir"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            with Checkpointer(path, keep_last=KEEP) as doomed:
                doomed.save(step, tree(value))
        except Killed:
            return True
    return False


def harm(folder, rng):
    if rng.random() < 0.5:
        (folder / "_CHECKPOINT_METADATA").write_text("{")
        return "manifest"
    file = max(folder.rglob("*"), key=lambda x: x.stat().st_size)
    file.write_bytes(file.read_bytes()[:1000])
    return "array"


@pytest.mark.parametrize("seed", sweep(range(8), quick=[0]))
def test_the_latest_sound_step_is_never_lost_and_no_other_file_is_touched(
    tmp_path, monkeypatch, seed
):
    rng, reader = np.random.default_rng(seed), Checkpointer(tmp_path)
    writer = Checkpointer(tmp_path, keep_last=KEEP)
    values, damaged, files, set_aside = {}, {}, [], 0

    def sound():
        return [step for step in sorted(values) if step not in damaged]

    def drop(steps):
        for step in steps:
            del values[step]
            damaged.pop(step, None)

    def prunable():
        return [step for step in sorted(values) if damaged.get(step) != "manifest"][:-KEEP]

    for time, event in enumerate(["save", *rng.choice(EVENTS, 30), "save"]):
        step = max(values, default=0) + 10 * int(rng.integers(1, 3))
        if event == "save":
            writer.save(step, tree(time))
            writer.wait()
            values[step] = time
            drop(prunable())
        elif event == "kill":
            moves = int(rng.choice([0, 1, 2, 3, 8, 15]))
            save_and_be_killed(tmp_path, step, time, moves, monkeypatch)
            if reader.latest_step == step:
                values[step] = time
            # Each step that was due is either whole or gone. The check below reads the whole ones.
            drop([x for x in prunable() if x not in reader._directory.steps()])
        elif event == "damage" and len(sound()) > 1:
            victim = int(rng.choice(sound()))
            damaged[victim] = harm(tmp_path / str(victim), rng)
        elif event == "restart":
            writer = Checkpointer(tmp_path, keep_last=KEEP)
            lost = [x for x in values if x > sound()[-1]]
            with warnings.catch_warnings(record=True, action="always") as caught:
                restored = writer.restore(tree(0), skip_damaged=True)
            assert restored["value"] == values[sound()[-1]]
            assert any("damaged" in str(x.message) for x in caught) == bool(lost)
            set_aside += len(lost)
            drop(lost)
        elif event == "roll back":
            back = int(rng.choice(sound()))
            writer.discard_after(back)
            set_aside += sum(x > back and kind == "manifest" for x, kind in damaged.items())
            drop([x for x in values if x > back])
        elif event == "user's file":
            files.append(tmp_path / str(step + int(rng.choice([0, 5]))) / f"results{time}.csv")
            files[-1].parent.mkdir(exist_ok=True)
            files[-1].write_text("mine")

        assert reader._directory.steps() == sorted(values), event
        for checked in {sound()[0], sound()[-1]}:
            np.testing.assert_equal(reader.restore(tree(0), checked), tree(values[checked]))
        for file in files:  # One in a damaged step's folder is set aside with it.
            assert [x.read_text() for x in tmp_path.glob(f"{file.parent.name}*/{file.name}")] == [
                "mine"
            ]
        assert len(list(tmp_path.glob("*.damaged*"))) == set_aside

    writer.save(10_000, tree(0))
    writer.wait()
    assert not [*tmp_path.glob("*.writing*"), *tmp_path.glob("*/_OPTAX_ACCUM_INCOMPLETE")]
