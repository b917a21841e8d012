"""Fine-tune a vision-language model on conversations, then have it answer.

    python examples/vision_language.py MODEL [CONVERSATIONS]

MODEL is a name on the Hugging Face Hub, such as llava-hf/llava-interleave-qwen-0.5b-hf, or a folder.
"""

import sys

from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

from datamodules import VisionLanguageDataModule
from datamodules.integrations.transformers import Trainer
from datamodules.tools import draw_demo

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    source = sys.argv[2] if len(sys.argv) > 2 else draw_demo() / "conversations.json"
    processor = AutoProcessor.from_pretrained(sys.argv[1])
    model = AutoModelForImageTextToText.from_pretrained(sys.argv[1])
    data = VisionLanguageDataModule(source, processor=processor, batch_size=2, val_split=4, group_by_length=True)
    arguments = TrainingArguments("vision-language-run", num_train_epochs=1, eval_strategy="epoch", report_to=[])
    Trainer(model, arguments, data=data).train()

    # Prediction leaves each conversation's last answer out, and pads on the left.
    batch = data.first_batch("predict")
    inputs = {name: value.to(model.device) for name, value in data.model_inputs(batch).items()}
    tokens = model.eval().generate(**inputs, max_new_tokens=12)[:, inputs["input_ids"].shape[1] :]
    for id, answer in zip(batch["id"], processor.batch_decode(tokens, skip_special_tokens=True), strict=True):
        print(f"Answer for {id}: {answer!r}")
