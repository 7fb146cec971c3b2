import pytest
import torch
from safetensors.torch import save_file

from recloom._torch import tensor_file
from recloom.train import Checkpoint, Hook
from tests.train.jobs import fit


class Remembers(Hook):
    def __init__(self, text=""):
        self.text = text

    def state_dict(self):
        return {"text": self.text}

    def load_state_dict(self, state):
        self.text = state["text"]


def test_a_checkpoint_whose_header_passes_100_megabytes_resumes(tmp_path):
    fit([Remembers("x" * 101_000_000), Checkpoint(tmp_path, keep=1)], epochs=1)
    run = fit([hook := Remembers(), Checkpoint(tmp_path, keep=1)], epochs=1, resume=True)
    assert (run.resumed, len(hook.text)) == (True, 101_000_000)


def test_the_librarys_files_are_read_as_it_wrote_them(tmp_path):
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "none": torch.zeros(0, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "rows": torch.randn(3, 5).bfloat16(),
    }
    save_file(tensors, path := tmp_path / "file", {"note": "text"})
    found, metadata = tensor_file.read(path, check=False)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert metadata == {"note": "text"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data + b"0",
        lambda data: data.replace(b"[4]", b"[5]"),
        lambda data: data.replace(b"F32", b"F33"),
        lambda data: (50_000).to_bytes(8, "little") + b"[" * 50_000,
    ],
)
def test_a_header_that_does_not_fit_its_file_is_damage(tmp_path, damage):
    save_file({"x": torch.ones(4)}, path := tmp_path / "file")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tensor_file.DamagedFileError):
        tensor_file.read(path, check=False)
