import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_custom_ranker_learns_and_its_hook_is_restored(tmp_path, capsys):
    outputs = []
    for _ in range(2):
        runpy.run_path(EXAMPLES / "custom_ranker.py")["main"](tmp_path)
        outputs.append(capsys.readouterr())
    assert float(outputs[0].out.split()[-1]) > 0.8
    assert outputs[1].out == outputs[0].out
    assert outputs[1].err.startswith("Resuming")


def test_digits(capsys):
    runpy.run_path(EXAMPLES / "digits.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.96
