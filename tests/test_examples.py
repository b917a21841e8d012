"""The scripts in examples/ run as they are, but for one epoch."""

import runpy
import sys
from functools import partial
from pathlib import Path

import lightning
import pytest

from tests.language.families import llava

EXAMPLES = Path(__file__).parents[1] / "examples"
LAST_WORDS = {
    "classification": "accuracy",
    "self_supervised": "Nearest-neighbour accuracy: 0.",
    "segmentation": "Mean IoU: 0.",
    "detection": "mAP: 0.",
    "controlnet": "Epoch 3: loss",
    "vision_language": "Answer for shapes/",
    "object_storage": "160 samples before the stop, 320 after it, 0 twice",
    "own_format": "['circle', 'star', 'triangle'] 60 torch.Size([8, 3, 64, 64])",
}


def one_epoch(trainer, **options):
    return trainer(**{**options, "max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False})


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_it_runs(script, demo, monkeypatch, capsys):
    monkeypatch.setattr(lightning, "Trainer", partial(one_epoch, lightning.Trainer))
    monkeypatch.setattr(sys, "argv", [str(script)])
    if script.stem == "vision_language":
        for each in llava():
            each.save_pretrained("model")
        sys.argv.append("model")
    for _ in range(2 if script.stem == "controlnet" else 1):  # which resumes
        runpy.run_path(str(script), run_name="__main__")
    assert LAST_WORDS[script.stem] in capsys.readouterr().out
