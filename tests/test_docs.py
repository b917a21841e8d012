"""The examples in the README and the manual run, and their links lead somewhere."""

import doctest
import inspect
import re
import shlex
from pathlib import Path

import docstring_parser
import lightning
import pytest
import torch
from torchvision.transforms import v2

import datamodules
from datamodules import collate, tools
from datamodules.options import OPTIONS
from tests.app.running import command
from tests.data import TO_FLOAT, write
from tests.language.families import llava

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# A block is not run if a comment above it says so. A YAML block's file is the last name in the text before it.
BLOCK = re.compile(
    r"(?:`(?P<file>[\w/]+\.yaml)`:\n\n|(?P<note><!-- not run.*-->)\n)?```(?P<kind>\w+)\n(?P<code>(?s:.*?))```"
)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3 * 16 * 16, 3)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.head(images.view(len(images), -1)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.fixture
def names(demo):
    """The variables that the examples leave to the reader."""
    transform = v2.Compose([v2.RandomResizedCrop(16), *TO_FLOAT])
    return {"model": Model(), "my_torchvision_transform": transform, "processor": llava()[0], "__name__": __name__}


def run_line(line):
    words = shlex.split(line.replace("python train.py", "datamodules train"), comments=True)
    if words[0] == "datamodules":
        quick = ["trainer.max_epochs=1", "trainer.limit_train_batches=2", "data.image_size=16"] * (words[1] == "train")
        flags = [word for word in words[2:] if word == "--multirun"]
        assert command(words[1], *flags, *(word for word in words[2:] if word not in flags), *quick) == 0, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_examples_run(page, names, tmp_path, capsys):
    for block in BLOCK.finditer(page.read_text()):
        if block["file"]:
            write(tmp_path, {block["file"]: block["code"]})
        elif block["kind"] == "python" and not block["note"]:
            exec(compile(block["code"], str(page), "exec"), names if page.stem == "tutorial" else dict(names))
            printed = re.split(r"[\r\n]", capsys.readouterr().out)
            for shown, goes_on in re.findall(r"^print\(.*\)  # (.*?)(…?)$", block["code"], re.MULTILINE):
                assert any(line.startswith(shown) if goes_on else line == shown for line in printed), (shown, printed)
        elif block["kind"] == "sh" and not block["note"]:
            for line in block["code"].splitlines():
                run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_option_is_listed_as_it_is_declared():
    listed = re.findall(r"^\| `(\w+)` \| `(.*?)` \| (.*) \|$", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    declared = [
        (name, repr(each.default).replace("'", '"'), each.metadata["meaning"]) for name, each in OPTIONS.items()
    ]
    assert listed == declared


PUBLIC = [
    *(getattr(package, name) for package in (datamodules, datamodules.table, tools) for name in package.__all__),
    *(each for each in vars(collate).values() if inspect.isclass(each) and each.__module__ == collate.__name__),
]
METHODS = "dataloader dataset first_batch preview model_inputs with_options load_from_checkpoint".split()


@pytest.mark.parametrize(
    "public",
    [
        *(each for each in PUBLIC if callable(each) and not (inspect.isclass(each) and issubclass(each, Exception))),
        *(getattr(datamodules.DataModule, name) for name in METHODS),
    ],
    ids=lambda each: each.__name__,
)
def test_a_public_name_documents_its_arguments_and_gives_an_example(public):
    docstring = docstring_parser.parse(inspect.getdoc(public))
    arguments = set(inspect.signature(public).parameters) - {"self"}
    assert {each.arg_name.lstrip("*") for each in docstring.params} == arguments
    assert ">>>" in docstring.examples[0].description + (docstring.examples[0].snippet or "")


def test_the_examples_of_the_collate_components_give_what_they_show():
    results = doctest.testmod(collate)
    assert (results.failed, results.attempted) == (0, 6)


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
    assert {each.__name__ for each in PUBLIC if callable(each)} - listed <= {"BytesList"}
