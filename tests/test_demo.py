import re
import sys

import jax
import numpy as np
import pytest
from helpers import ROOT, finish, make_mesh, place, start_python

from optax_accum.checkpoint import Checkpointer, _leaves
from optax_accum.demo.__main__ import load, main
from optax_accum.demo._model import Transformer
from optax_accum.demo._train import init_params, make_optimizer, new_run, train

TEXT = "\n\n".join(f"Paragraph {n}:\n" + "naïve words " * (n % 9) ** 2 for n in range(30))


@pytest.mark.slow
def test_it_trains_on_two_devices_resumes_and_plots(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    command = ["-m", "optax_accum.demo", "text", "--checkpoint-dir", "saved", "--updates"]
    finish(start_python(*command, 3, devices=2, cwd=tmp_path))
    out = finish(start_python(*command, 25, "--plot", "run.png", cwd=tmp_path))
    assert "Resumed at paragraph" in out
    assert int(re.search(r"saved (\d+)% of the padding", out)[1]) > 60
    assert re.search(r"updates +25,", out)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", out).groups())
    ours, theirs = map(float, re.findall(r"(?:optax_accum|MultiSteps) +(\S+)", out))
    assert after < before / 2
    assert ours < 1e-5 < 1e-2 < theirs
    assert (tmp_path / "run.png").stat().st_size > 10_000


@pytest.mark.slow
def test_it_trains_in_bfloat16_alone_and_names_the_flag_on_a_wrong_resume(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    command = ["text", "--checkpoint-dir", "saved", "--updates", "25"]
    out = finish(start_python("-m", "optax_accum.demo", *command, "--bfloat16"))
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", out).groups())
    assert after < before / 2 and "8 bytes a parameter" in out
    assert 1e-3 < float(re.search(r"optax_accum +(\S+)", out)[1]) < 1e-2
    monkeypatch.setattr(sys, "argv", ["demo", *command])
    with pytest.raises(SystemExit, match="pass --bfloat16 if"):
        main()
    assert "16 bytes a parameter" in capsys.readouterr().out


def test_the_run_has_the_leaves_that_the_released_demo_saved():
    params = jax.eval_shape(Transformer().init, jax.random.key(0), *np.zeros((2, 1, 1), int))[
        "params"
    ]
    params = place(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), params), make_mesh((1,)))
    leaves = _leaves.named_leaves(new_run(params, make_optimizer()))
    actual = [f"{name} {_leaves.describe(name, leaf)}" for name, leaf in leaves.items()]
    assert actual == (ROOT / "tests/fixtures/format_1_demo_leaves.txt").read_text().splitlines()


@pytest.mark.slow
def test_resuming_with_a_shorter_text_names_the_cause(tmp_path):
    params = init_params()
    with Checkpointer(tmp_path) as checkpointer:
        run = new_run(place(params, make_mesh((1,))), make_optimizer())
        checkpointer.save(1, run | {"row": 16})
        with pytest.raises(SystemExit, match="at paragraph 16, but this text has only 3"):
            train(params, np.zeros((3, 257), np.int32), 5, checkpointer)


def test_crlf_a_bom_and_decomposed_accents_change_nothing_and_no_text_is_lost(tmp_path):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "windows").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    rows = load(tmp_path / "clean")
    np.testing.assert_array_equal(load(tmp_path / "windows"), rows)
    (tmp_path / "decomposed").write_bytes(TEXT.replace("ï", "i\u0308").encode())
    np.testing.assert_array_equal(load(tmp_path / "decomposed"), rows)
    assert (rows == ord("w")).sum() == TEXT.count("w")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \r\n\r\n", "is empty"),
        (b"Hello.", "only one"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("a\n\nb".encode("utf-16-le"), "NUL bytes"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_gets_one_line(tmp_path, monkeypatch, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "text")])
    with pytest.raises(SystemExit, match=message) as stop:
        main()
    assert "\n" not in stop.value.code
