"""The real processor and model classes of six families, with tiny vocabularies and random weights."""

from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

_CORPUS = ["what is this? a cat and a dog\n\nUSER: ASSISTANT: user model assistant system yes no how many two"] * 2
_PARTS = "{% for part in message.content %}{{ IMAGE if part.type == 'image' else part.text TRIM }}{% endfor %}"


def template(start, turn, prompt, image, trim=""):
    parts = _PARTS.replace("IMAGE", repr(image)).replace("TRIM", trim)
    return (
        f"{start}{{% for message in messages %}}{turn.replace('PARTS', parts)}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def tokenizer(special=(), wrap="<s> $A", corpus=_CORPUS, **named):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokens, alphabet = ["<pad>", "<s>", "</s>", *special, *named.values()], pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        corpus, trainers.BpeTrainer(special_tokens=tokens, initial_alphabet=alphabet, show_progress=False)
    )
    core.post_processor = processors.TemplateProcessing(wrap, f"{wrap} $B:1", [("<s>", 1), ("</s>", 2)])
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named, **ends)


_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = {**_SMALL, "image_size": 16, "patch_size": 8, "initializer_range": 0.3}
_SQUARE = {"size": {"height": 16, "width": 16}}


def _text(words, **more):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {**_SMALL, **ids, "vocab_size": len(words), "num_key_value_heads": 2, "initializer_range": 0.3, **more}


def llava():
    words = tokenizer(image_token="<image>")
    turn = "{{ message.role | upper }}: PARTS{{ '</s>' if message.role == 'assistant' else ' ' }}"
    images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=_SQUARE["size"])
    chat = template("{{ bos_token }}", turn, "ASSISTANT:", "<image>\n")
    processor = hf.LlavaProcessor(images, words, 8, "default", chat, num_additional_image_tokens=1)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_VISION),
        text_config=hf.LlamaConfig(**_text(words)),
        image_token_index=words.image_token_id,
    )
    return processor, hf.LlavaForConditionalGeneration(config)


def gemma3():
    marks = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    words = tokenizer(["<start_of_turn>", "<end_of_turn>"], **marks)
    turn = "<start_of_turn>{{ 'model\n' if message.role == 'assistant' else 'user\n' }}PARTS{{ '<end_of_turn>\n' }}"
    chat = template("{{ bos_token }}", turn, "{{ '<start_of_turn>model\n' }}", "<start_of_image>", "| trim")
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(**_SQUARE), words, chat, image_seq_length=4)
    ids = {f"{name}_index": words.convert_tokens_to_ids(token) for name, token in marks.items()}
    config = hf.Gemma3Config(text_config=_text(words, head_dim=16), vision_config=_VISION, mm_tokens_per_image=4, **ids)
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # zeros would hide the images
    return processor, model


def qwen2_vl():
    marks = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    words = tokenizer(marks, "$A", image_token="<|image_pad|>", video_token="<|video_pad|>")
    turn = "<|im_start|>{{ message.role + '\n' }}PARTS{{ '<|im_end|>\n' }}"
    chat = template("", turn, "{{ '<|im_start|>assistant\n' }}", "<|vision_start|><|image_pad|><|vision_end|>")
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 256, "longest_edge": 2500}, patch_size=8)
    processor = hf.Qwen2VLProcessor(images, words, hf.Qwen2VLVideoProcessor(), chat)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10.0}
    config = hf.Qwen2VLConfig(
        text_config=_text(words, rope_parameters=rope),
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 8},
        image_token_id=words.image_token_id,
        video_token_id=words.video_token_id,
        vision_start_token_id=words.convert_tokens_to_ids("<|vision_start|>"),
    )
    return processor, hf.Qwen2VLForConditionalGeneration(config)


def paligemma():
    images = hf.SiglipImageProcessor(**_SQUARE)
    images.image_seq_length = 4
    processor = hf.PaliGemmaProcessor(images, tokenizer(wrap="$A", image_token="<image>"))
    config = hf.PaliGemmaConfig(
        vision_config={**_VISION, "model_type": "siglip_vision_model"},
        text_config=_text(processor.tokenizer, model_type="gemma", head_dim=16),
        image_token_index=processor.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )
    return processor, hf.PaliGemmaForConditionalGeneration(config)


def _instructblip(words, text_config):
    processor = hf.InstructBlipProcessor(hf.BlipImageProcessor(**_SQUARE), words, tokenizer(wrap="<s> $A </s>"), 3)
    config = hf.InstructBlipConfig(
        vision_config=_VISION,
        qformer_config={**_SMALL, "vocab_size": len(words), "encoder_hidden_size": 32, "initializer_range": 0.3},
        text_config=text_config(words),
        num_query_tokens=3,
        image_token_index=words.convert_tokens_to_ids("<image>"),
    )
    return processor, hf.InstructBlipForConditionalGeneration(config)


def instructblip():
    return _instructblip(tokenizer(), lambda words: _text(words, model_type="llama"))


def instructblip_t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    ids = {"eos_token_id": 2, "bos_token_id": 1}
    return _instructblip(
        tokenizer(wrap="$A </s>"), lambda words: {"model_type": "t5", "vocab_size": len(words), **sizes, **ids}
    )


def trocr():
    words = tokenizer(wrap="<s> $A </s>")
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "init_std": 0.3}
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**_VISION), hf.TrOCRConfig(vocab_size=len(words), **sizes)
    )
    config.decoder_start_token_id, config.pad_token_id = 2, 0
    return hf.TrOCRProcessor(hf.ViTImageProcessor(**_SQUARE), words), hf.VisionEncoderDecoderModel(config)


CHAT = ["llava", "gemma3", "qwen2_vl"]
ALL = [*CHAT, "paligemma", "instructblip", "instructblip_t5", "trocr"]


@cache
def family(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        processor, model = globals()[name]()
    return processor, model.eval().requires_grad_(False)


def model_inputs(batch):
    """Without ids, texts and conversations."""
    return {name: value for name, value in batch.items() if not isinstance(value, list)}
