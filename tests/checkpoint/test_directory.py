"""What happens to the folders: other writers, other people's files, debris and policies."""

import itertools
import os
import shutil

import grain
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp

from optax_accum.checkpoint import Checkpointer
from optax_accum.checkpoint._directory import Directory

KEEP, SAVE = ocp.training.preservation_policies, ocp.training.save_decision_policies


def names(path):
    return sorted(child.name for child in path.iterdir())


def save(path, *steps, **options):
    with Checkpointer(path, **options) as ckpt:
        for step in steps:
            ckpt.save(step, [step])


def test_nothing_that_is_not_ours_is_listed_or_deleted(tmp_path):
    run = tmp_path / "run"
    save(tmp_path / "elsewhere", 1)
    save(run, 2)
    files = ["2024/results.csv", "9999/state/notes", "7", "2/eval.json", "0003/x", "3.writing/x"]
    for name in files:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("mine")
    os.symlink(tmp_path / "elsewhere/1", run / "1")
    ocp.save(run / "3", {"theirs": np.ones(2)})
    save(run, 3000, 4000, 5000, keep_last=2)
    assert [(run / name).read_text() for name in files] == ["mine"] * len(files)
    assert ocp.load(run / "3")["theirs"].tolist() == [1, 1]
    assert names(run / "2") == ["eval.json"] and "3000" not in names(run)
    ckpt = Checkpointer(run)
    assert (ckpt.latest_step, ckpt.restore([0], 1)) == (5000, [1])
    with pytest.raises(FileExistsError, match="9999 is in the way"):
        ckpt.save(9999, [0])
    with pytest.raises(ValueError, match="written by plain Orbax"):
        ckpt.restore([0], 3, skip_damaged=True)
    with pytest.raises(ValueError, match="written by plain Orbax"):
        ckpt.discard_after(1)
    assert ckpt.latest_step == 5000


def test_by_default_nothing_is_deleted(tmp_path):
    save(tmp_path, *range(1, 6))
    save(tmp_path, 6)
    assert names(tmp_path) == list("123456")


def test_a_save_that_fails_deletes_nothing(tmp_path):
    save(tmp_path, 1, 2, 3)
    with pytest.raises(TypeError), Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(4, [object()])
    assert names(tmp_path) == list("123")


def test_a_policy_alone_also_keeps_the_newest_three(tmp_path):
    save(tmp_path, *range(1, 7), preservation_policy=KEEP.CustomSteps([1]))
    assert names(tmp_path) == list("1456")


def test_a_second_writer_raises_and_a_reader_sees_new_steps(tmp_path):
    first, second = Checkpointer(tmp_path), Checkpointer(tmp_path)
    first.save(4, ["first"])
    with pytest.raises(ValueError, match="not newer than step 4"):
        second.save(4, ["second"])
    assert (second.latest_step, second.restore([""])) == (4, ["first"])


def test_a_writer_in_another_process_that_finishes_first_is_not_overwritten(tmp_path, monkeypatch):
    save(tmp_path / "theirs", 4)
    start = ocp.save_async

    def overtaken(*args, **kwargs):
        os.rename(tmp_path / "theirs/4", tmp_path / "4")
        return start(*args, **kwargs)

    monkeypatch.setattr(ocp, "save_async", overtaken)
    with pytest.raises(ValueError, match="not newer than step 4"), Checkpointer(tmp_path) as ckpt:
        ckpt.save(4, [-1])
    assert ckpt.restore([0]) == [4]


def test_a_step_that_is_pruned_while_it_is_read_is_not_damage(tmp_path, monkeypatch):
    save(tmp_path, 1)
    load = ocp.load

    def late(*args, **kwargs):
        monkeypatch.setattr(ocp, "load", load)
        save(tmp_path, 2, keep_last=1)
        return load(*args, **kwargs)

    monkeypatch.setattr(ocp, "load", late)
    assert Checkpointer(tmp_path).restore([0]) == [2]


def test_debris_is_not_listed_and_goes_before_the_next_save(tmp_path):
    save(tmp_path, 1, 2)
    drafts = ["3.orbax-checkpoint-tmp", "3.writing-0123456789ab", "9.writing-0123456789ab"]
    for name in drafts:
        shutil.copytree(tmp_path / "2", tmp_path / name)
    assert Checkpointer(tmp_path).latest_step == 2
    save(tmp_path, 3)
    assert names(tmp_path) == ["1", "2", "3"]


def test_a_run_rolls_back_and_goes_on(tmp_path):
    save(tmp_path, 100, 200, 300)
    (tmp_path / "300/_CHECKPOINT_METADATA").write_text("{")
    with Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore([0], 100) == [100]
        with pytest.raises(ValueError, match="discard_after"):
            ckpt.save(200, [-200])
        with pytest.raises(FileNotFoundError, match="no step 50"):
            ckpt.discard_after(50)
        ckpt.discard_after(100)
        assert names(tmp_path) == ["100", "300.damaged"]
        ckpt.save(200, [-200])
        ckpt.wait()
        shutil.rmtree(tmp_path / "200")
        ckpt.save(200, [-2])
        assert ckpt.restore([0]) == [-2]


def test_policies_choose_what_is_saved_and_kept_across_restarts(tmp_path):
    best = KEEP.BestN(get_metric_fn=lambda m: m["loss"], n=1, reverse=True)
    options = {
        "keep_last": 1,
        "save_decision_policy": SAVE.FixedIntervalPolicy(2),
        "preservation_policy": KEEP.AnyPreservationPolicy([best, KEEP.CustomSteps([6])]),
    }
    losses = {2: 5.0, 4: 1.0, 6: 3.0, 8: np.nan, 10: 2.0, 12: 4.0, 13: 9.0}
    for steps in (range(1, 6), range(6, 14)):
        with Checkpointer(tmp_path, **options) as ckpt:
            for step in steps:
                ckpt.save(step, [step], metrics={"loss": losses.get(step, 0)}, force=step == 13)
    assert names(tmp_path) == ["13", "4", "6", "8"]


def test_a_preemption_and_the_earlier_saves_reach_the_policy(tmp_path, monkeypatch):
    target = "jax.experimental.multihost_utils.reached_preemption_sync_point"
    monkeypatch.setattr(target, lambda step: step == 3)
    either = SAVE.AnySavePolicy([SAVE.InitialSavePolicy(), SAVE.PreemptionCheckpointingPolicy()])
    save(tmp_path, 1, 2, 3, 4, save_decision_policy=either)
    save(tmp_path, 5, save_decision_policy=either)
    assert names(tmp_path) == ["1", "3"]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(TypeError, match="save_decision_policy=10"):
        Checkpointer(tmp_path, save_decision_policy=10)
    with pytest.raises(TypeError, match="dict of numbers"):
        Checkpointer(tmp_path).save(1, [1], metrics=0.5)


def test_a_users_file_in_a_steps_folder_blocks_nothing(tmp_path):
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, [1])
        for value in (2, -2):
            ckpt.save(2, [value])
            (tmp_path / "2").mkdir(exist_ok=True)
            (tmp_path / f"2/notes{value}").write_text("mine")
            assert ckpt.restore([0]) == [value]
            ckpt.discard_after(1)
    assert (names(tmp_path), names(tmp_path / "2")) == (["1", "2"], ["notes-2", "notes2"])


def test_a_policy_that_fails_costs_no_step(tmp_path):
    best = KEEP.BestN(get_metric_fn=lambda m: m["loss"], n=1)
    ckpt = Checkpointer(tmp_path, keep_last=1, preservation_policy=best)
    with pytest.warns(UserWarning, match="Nothing was pruned.*KeyError.*'val'"), ckpt:
        for step in range(3):
            ckpt.save(step, [step], metrics={"val": 1})
    assert names(tmp_path) == ["0", "1", "2"]


def test_a_writer_whose_draft_was_swept_commits_nothing(tmp_path, monkeypatch):
    start = ocp.save_async

    def swept(draft, *args, **kwargs):
        shutil.rmtree(draft.parent)
        return start(draft, *args, **kwargs)

    monkeypatch.setattr(ocp, "save_async", swept)
    with pytest.raises(ValueError, match="another run began to write"):
        save(tmp_path, 4)
    assert names(tmp_path) == []


@pytest.mark.parametrize("name", ["run[lr=0.1]", "a\\b", "*?", "é #%41|:{}"])
def test_any_name_of_a_directory_is_taken_as_it_is(tmp_path, name):
    with Checkpointer(tmp_path / name, keep_last=1) as ckpt:
        for step in (1, 2):
            ckpt.save(step, [np.full(3, step)])
        assert ckpt.restore([np.zeros(3, int)])[0].tolist() == [2, 2, 2]
    assert (names(tmp_path), names(tmp_path / name)) == ([name], ["2"])


def test_the_users_context_holds_for_a_restore(tmp_path):
    save(tmp_path, 1)
    context = ocp.Context()
    context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
    with context, pytest.raises(Exception, match=r"(?i)safetensors"):
        Checkpointer(tmp_path).restore([0])


def test_an_iterators_state_keeps_its_types(tmp_path):
    class Loader:
        state = None
        __next__ = None

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = state

    loader = Loader()
    loader.state = {1: (2**100, [None]), "1": {"dict": 0.5}, (0, "a"): {"tuple": True}}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, [loader])
        assert ckpt.restore([Loader()])[0].state == loader.state


def test_grain_goes_on_at_the_next_row_with_another_batch_size(tmp_path):
    rows = grain.MapDataset.range(100).shuffle(seed=0)
    data = iter(rows.to_iter_dataset().batch(4))
    seen = [*next(data), *next(data)]
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, [data])
        (resumed,) = ckpt.restore([iter(rows.to_iter_dataset().batch(3))])
    assert [*seen, *next(resumed)] == list(rows)[:11]


def failure(action):
    """The message and the notes of the error that `action` raises."""
    with pytest.raises((OSError, ValueError)) as caught:
        action()
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


@pytest.mark.parametrize("moment", range(3))
def test_the_loser_of_a_race_is_told_so_whenever_the_winner_finishes(tmp_path, monkeypatch, moment):
    save(tmp_path / "theirs", 4)
    listings, steps = itertools.count(), Directory.steps

    def overtaken(self):  # The other run's step appears just after one of our listings.
        listed = steps(self)
        if next(listings) == moment and not (self.path / "4").exists():
            os.rename(tmp_path / "theirs/4", self.path / "4")
        return listed

    monkeypatch.setattr(Directory, "steps", overtaken)
    checkpointer = Checkpointer(tmp_path / "run")
    if moment < 2:
        assert "not newer than step 4" in failure(lambda: checkpointer.save(4, [-1]))
    else:
        checkpointer.save(4, [-1])
    assert checkpointer.restore([0]) == [4 if moment < 2 else -1]


def test_an_error_after_the_step_is_in_place_does_not_deny_it(tmp_path, monkeypatch):
    def pruned_by_the_other_run(self, step):
        raise FileNotFoundError(step)

    checkpointer = Checkpointer(tmp_path, keep_last=1)
    checkpointer.save(1, [1])
    monkeypatch.setattr(Directory, "delete", pruned_by_the_other_run)
    assert "Step 2 was saved" in failure(lambda: checkpointer.save(2, [2]))
    assert checkpointer.restore([0]) == [2]


def test_a_half_deleted_copy_with_leading_zeros_does_not_cost_the_step_of_that_number(tmp_path):
    save(tmp_path, 7)
    (tmp_path / "007").mkdir()
    (tmp_path / "007/_OPTAX_ACCUM_INCOMPLETE").touch()
    save(tmp_path, 8)
    assert Checkpointer(tmp_path).restore([0], 7) == [7]
