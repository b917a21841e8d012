import numpy as np
import pytest
from PIL import Image

from tests.data import encode, folder, write
from tests.modules.cases import CASES, module


@pytest.mark.parametrize("name", CASES)
def test_every_module_has_one_that_a_notebook_can_show(tmp_path, name):
    image = module(name, tmp_path).preview(count=4)
    assert image._repr_png_()
    assert len(image.getcolors(1 << 24)) > 100


def test_normalisation_is_undone_and_the_cursor_stays(tmp_path):
    data = folder(write(tmp_path, {"a/0.png": encode(Image.new("RGB", (30, 30), (200, 90, 30)))}))
    assert tuple(np.asarray(data.preview())[100, 100]) == (200, 90, 30)
    assert data.state_dict()["position"] == 0
