"""Real `transformers` tokenizers and processors, small enough to build on the spot."""

import string


def tokenizer(max_length=24, **options):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: number for number, token in enumerate(["<pad>", "<unk>", "<image>", *string.printable])}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", model_max_length=max_length, **options
    )


def _image_processor(side):
    from transformers import CLIPImageProcessor

    return CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})


def clip_processor(side=16):
    from transformers import CLIPProcessor

    return CLIPProcessor(image_processor=_image_processor(side), tokenizer=tokenizer())


def llava_processor():
    from transformers import LlavaProcessor

    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}?"
    words = tokenizer(200, extra_special_tokens={"image_token": "<image>"})
    return LlavaProcessor(_image_processor(16), words, patch_size=8, chat_template=template)
