"""A loop of the shape that the training scripts of `diffusers` have, on real ranks."""

import math
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from diffusers import ControlNetModel, UNet2DConditionModel
from diffusers.optimization import get_scheduler

from datamodules.integrations.accelerate import accelerate_loader
from tests.modules.cases import COUNT, module
from tests.tiny import tokenizer
from tests.training import in_step_order, on_ranks, succeeded

EPOCHS, ACCUMULATION = 3, 4
_BLOCKS = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
_TINY = {
    "in_channels": 3,
    "out_channels": 3,
    "norm_num_groups": 2,
    "cross_attention_dim": 4,
    "layers_per_block": 1,
    **_BLOCKS,
}


class _ControlNet(torch.nn.Module):
    options = {"image_size": 8}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.unet = UNet2DConditionModel(**_TINY)
        self.controlnet = ControlNetModel.from_unet(self.unet, conditioning_embedding_out_channels=[4])
        self.unet.requires_grad_(False)

    def forward(self, batch):
        given = batch["image"], 1, torch.ones(len(batch["id"]), 1, 4)
        down, middle = self.controlnet(*given, batch["conditioning_image"], return_dict=False)
        return self.unet(*given, down_block_additional_residuals=down, mid_block_additional_residual=middle).sample


class _Sdxl(torch.nn.Module):
    options = {  # noqa: RUF012
        "buckets": [(8, 8), (16, 8)],
        "extra_fields": ["original_size", "crop_top_left"],
        "tokenizer": [tokenizer(4), tokenizer(4)],
    }

    def __init__(self):
        super().__init__()
        added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
        self.unet = UNet2DConditionModel(**_TINY, **added, projection_class_embeddings_input_dim=4 + 6 * 2)

    def forward(self, batch):
        target_size = torch.tensor(batch["image"].shape[2:]).expand(len(batch["id"]), 2)
        time_ids = torch.cat([batch["original_size"], batch["crop_top_left"], target_size], dim=1)
        added = {"time_ids": time_ids, "text_embeds": batch["input_ids_2"] / 100}
        return self.unet(batch["image"], 1, batch["input_ids"][:, None] / 100, added_cond_kwargs=added).sample


def _train(kind, root, resume=None, skips=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    loader = accelerate_loader(
        module("paired", root, batch_size=2, val_split=0, num_workers=0, **kind.options), accelerator
    )
    torch.manual_seed(0)
    model = kind()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    updates = math.ceil(math.ceil(len(loader) / accelerator.num_processes) / ACCUMULATION)
    scheduler = get_scheduler(
        "linear", optimizer, num_warmup_steps=0, num_training_steps=EPOCHS * updates * accelerator.num_processes
    )
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    step, seen, rates = resume or 0, [], []
    if resume:
        accelerator.load_state(f"step-{resume}")
    for epoch in range(step // updates, EPOCHS):
        is_first = skips and epoch == resume // updates
        for batch in accelerator.skip_first_batches(loader, step % updates * ACCUMULATION) if is_first else loader:
            with accelerator.accumulate(model):
                output = model(batch)
                accelerator.backward((output - torch.randn_like(output)).square().mean())
                for each in (optimizer.step, scheduler.step, optimizer.zero_grad):
                    each()
            seen.append(batch["id"])
            if accelerator.sync_gradients:
                step += 1
                rates.append(round(scheduler.get_last_lr()[0] * 60))
                if not resume:
                    accelerator.save_state(f"step-{step}")
    accelerator.wait_for_everyone()
    return seen, rates, sum(float(each.detach().sum()) for each in model.parameters())


def _gather(root):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(
        accelerate_loader(module("paired", root, batch_size=2, val_split=7, extra_fields=["index"]), accelerator, "val")
    )
    gathered = [
        (accelerator.gather_for_metrics(batch["index"]), accelerator.gather_for_metrics(batch["id"]))
        for batch in loader
    ]
    return torch.cat([indices for indices, _ in gathered]).tolist(), len({id for _, own in gathered for id in own})


def _all(kind, root):
    train = partial(_train, kind, root)
    return train(), train(3), train(3, skips=True), train(4), _gather(root)


@pytest.mark.parametrize("kind", [_ControlNet, _Sdxl])
def test_the_schedule_accumulation_resume_and_metrics_on_two_ranks(tmp_path, kind):
    module("paired", tmp_path)
    outcomes = succeeded(on_ranks(2, _all, kind, tmp_path))
    assert len(set(in_step_order([whole[0][:6] for whole, *_ in outcomes]))) == COUNT
    for (seen, rates, weights), in_mid_epoch, skipping, at_an_end, gathered in outcomes:
        assert rates == [5, 4, 3, 2, 1, 0]  # two updates in each epoch of six batches
        assert in_mid_epoch == skipping == (seen[10:], rates[3:], weights)
        assert at_an_end == (seen[12:], rates[4:], weights)
        assert gathered == (list(range(7)), 7)


def test_skipping_without_a_saved_state(tmp_path):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(accelerate_loader(module("image_folder", tmp_path), accelerator))
    epochs = [[batch["id"] for batch in loader] for _ in range(3)]
    loader.set_epoch(1)
    assert [batch["id"] for batch in accelerator.skip_first_batches(loader, 2)] == epochs[1][2:]
    assert [batch["id"] for batch in loader] == epochs[2]
