"""A loop of the shape that the training scripts of `diffusers` have, on real ranks."""

import math

import torch
from accelerate import Accelerator
from diffusers import ControlNetModel, UNet2DConditionModel
from diffusers.optimization import get_scheduler

from datamodules.integrations.accelerate import accelerate_loader
from tests.modules.cases import COUNT, module
from tests.training import in_step_order, on_ranks, succeeded

EPOCHS, ACCUMULATION = 3, 4


def _models():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DConditionModel(
        in_channels=3, out_channels=3, norm_num_groups=2, cross_attention_dim=4, layers_per_block=1, **blocks
    )
    return unet.requires_grad_(False), ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=[4])


def _train(root, resume=None, skips=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    loader = accelerate_loader(
        module("paired", root, batch_size=2, val_split=0, image_size=8, num_workers=0), accelerator
    )
    unet, controlnet = _models()
    optimizer = torch.optim.SGD(controlnet.requires_grad_().parameters(), 0.1)
    updates = math.ceil(math.ceil(len(loader) / accelerator.num_processes) / ACCUMULATION)
    scheduler = get_scheduler(
        "linear", optimizer, num_warmup_steps=0, num_training_steps=EPOCHS * updates * accelerator.num_processes
    )
    controlnet, optimizer, loader, scheduler = accelerator.prepare(controlnet, optimizer, loader, scheduler)
    step, seen, rates = resume or 0, [], []
    if resume:
        accelerator.load_state(f"step-{resume}")
    for epoch in range(step // updates, EPOCHS):
        is_first = skips and epoch == resume // updates
        for batch in accelerator.skip_first_batches(loader, step % updates * ACCUMULATION) if is_first else loader:
            with accelerator.accumulate(controlnet):
                given = batch["image"], 1, torch.ones(len(batch["id"]), 1, 4)
                down, middle = controlnet(*given, batch["conditioning_image"], return_dict=False)
                output = unet(*given, down_block_additional_residuals=down, mid_block_additional_residual=middle)
                accelerator.backward((output.sample - torch.randn_like(output.sample)).square().mean())
                for each in (optimizer.step, scheduler.step, optimizer.zero_grad):
                    each()
            seen.append(batch["id"])
            if accelerator.sync_gradients:
                step += 1
                rates.append(round(scheduler.get_last_lr()[0] * 60))
                if not resume:
                    accelerator.save_state(f"step-{step}")
    accelerator.wait_for_everyone()
    return seen, rates, sum(float(each.detach().sum()) for each in controlnet.parameters())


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


def _all(root):
    return _train(root), _train(root, 3), _train(root, 3, skips=True), _train(root, 4), _gather(root)


def test_the_schedule_accumulation_resume_and_metrics_on_two_ranks(tmp_path):
    module("paired", tmp_path)
    outcomes = succeeded(on_ranks(2, _all, tmp_path))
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
