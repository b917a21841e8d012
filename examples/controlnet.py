"""Train a tiny ControlNet in a loop of the kind that diffusers' scripts have. Run it again, and it resumes.

    accelerate launch examples/controlnet.py [FOLDER]

It works on pixels, with random weights. For Stable Diffusion, load its UNet, VAE, tokenizer and text encoder instead.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import ControlNetModel, DDPMScheduler, UNet2DConditionModel

from datamodules import PairedImageDataModule, ShuffleTags
from datamodules.integrations.accelerate import accelerate_loader
from datamodules.tools import draw_demo

EPOCHS, CHECKPOINT = 2, Path("controlnet-state")


def tokenize(texts):
    return torch.tensor([list(text.encode()[:40].ljust(40)) for text in texts])


if __name__ == "__main__":
    accelerator = Accelerator()
    with accelerator.main_process_first():
        root = sys.argv[1] if len(sys.argv) > 1 else draw_demo() / "outlines"
    data = PairedImageDataModule(
        root, image_size=16, batch_size=8, tokenizer=tokenize, text_transform=ShuffleTags(keep=1), prompt_dropout=0.1
    )
    loader = accelerate_loader(data, accelerator)

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = UNet2DConditionModel(in_channels=3, out_channels=3, cross_attention_dim=16, layers_per_block=1, **blocks)
    controlnet = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=[16])
    text_encoder, scheduler = torch.nn.Embedding(256, 16), DDPMScheduler()
    for frozen in (unet, text_encoder):
        frozen.requires_grad_(False).to(accelerator.device)
    optimizer = torch.optim.AdamW(controlnet.parameters(), 0.001)
    controlnet, optimizer, loader = accelerator.prepare(controlnet, optimizer, loader)
    if CHECKPOINT.exists():
        accelerator.load_state(CHECKPOINT)  # with the place in the data

    for _ in range(EPOCHS):
        for batch in loader:
            noise = torch.randn_like(batch["image"])
            steps = torch.randint(1000, (len(noise),), device=noise.device)
            given = scheduler.add_noise(batch["image"], noise, steps), steps, text_encoder(batch["input_ids"])
            down, middle = controlnet(*given, batch["conditioning_image"], return_dict=False)
            predicted = unet(*given, down_block_additional_residuals=down, mid_block_additional_residual=middle).sample
            loss = torch.nn.functional.mse_loss(predicted, noise)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(CHECKPOINT)
        accelerator.print(f"Epoch {data.state_dict()['epoch']}: loss {loss.item():.3f}")
