"""A real Trainer, a model that records what it is given, and real ranks."""

import multiprocessing
import os
import traceback
import zlib
from collections import defaultdict
from multiprocessing.connection import wait

import lightning
import torch
from torchmetrics.classification import MulticlassAccuracy

from tests.servers import free_port


class Recorder(lightning.LightningModule):
    """`seen[stage]` has a list for each batch, of each sample's id and a checksum of its pixels."""

    def __init__(self, estimates_steps=False):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = torch.nn.Parameter(torch.randn(3, 4, generator=generator))
        self.accuracy = MulticlassAccuracy(4, average="micro")
        self.seen, self.estimates_steps = defaultdict(list), estimates_steps

    def _scores(self, stage, batch):
        images = batch.get("image", batch.get("pixel_values"))
        self.seen[stage].append(
            [(id, zlib.crc32(each.numpy().tobytes())) for id, each in zip(batch["id"], images, strict=True)]
        )
        return torch.stack([each.float().mean((1, 2)) for each in images]).expand(-1, 3) @ self.weight

    def training_step(self, batch):
        scores = self._scores("train", batch)
        return torch.nn.functional.cross_entropy(scores, batch.get("label", torch.zeros(len(scores)).long()))

    def validation_step(self, batch):
        # A collective in every step, which hangs if one rank is a step short.
        self.log("score", self._scores("val", batch).mean(), on_step=True, sync_dist=True, batch_size=len(batch["id"]))

    def test_step(self, batch):
        scores = self._scores("test", batch)
        self.accuracy.update(scores, batch.get("label", torch.zeros(len(scores)).long()))
        self.log("accuracy", self.accuracy, batch_size=len(scores))

    def predict_step(self, batch):
        return {"best": self._scores("predict", batch).argmax(1)}

    def configure_optimizers(self):
        if self.estimates_steps:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def samples(self, stage="train"):
        return [sample for batch in self.seen[stage] for sample in batch]

    def ids(self, stage="train"):
        return [id for id, _ in self.samples(stage)]


class SaveAfter(lightning.Callback):
    """Saves "saved.ckpt" after a step, and may then call `then`."""

    def __init__(self, step, path, then=None):
        self.step, self.path, self.then = step, path, then

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)
            if self.then:
                self.then()


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Lightning deletes WORLD_SIZE after each run
    several = {"devices": ranks, "strategy": "ddp"} if ranks > 1 else {"devices": 1}
    return lightning.Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **several, **options})


def fit(data, ckpt_path=None, model=None, **options):
    model = model or Recorder()
    trainer(**options).fit(model, data, ckpt_path=ckpt_path)
    return model


def in_step_order(batches_by_rank):
    """The samples of all ranks, step by step."""
    return [sample for step in zip(*batches_by_rank, strict=True) for batch in step for sample in batch]


def on_ranks(count, work, *arguments):
    """What `work` returns or raises in each of so many processes, or the exit code of one that dies."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.training", "tests.data"])
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    environment |= {"LOCAL_WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
    started = []
    for rank in range(count):
        ours, theirs = context.Pipe()
        own = {**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        process = context.Process(target=_rank, args=(theirs, own, work, arguments))
        process.start()
        theirs.close()
        started.append((process, ours))
    try:
        return [_outcome(*each) for each in started]
    finally:
        for process, _ in started:
            process.kill()
            process.join()


def _outcome(process, pipe):
    assert wait([pipe], 180), "a rank hangs"
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return process.exitcode


def _rank(pipe, environment, work, arguments):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    try:
        pipe.send(work(*arguments))
    except Exception as error:
        error.add_note(traceback.format_exc())
        pipe.send(error)
    pipe.recv()  # leaving early would break the other ranks' last collective


def succeeded(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
