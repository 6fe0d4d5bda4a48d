"""Writes a small Qwen3-Omni with random weights and without experts into the folder given."""

import sys

import tokenizers
import torch
import transformers
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeTalkerTextMLP

_WIDTH = 64
_VOCABULARY = 151_680
# vllm-omni has some of these numbers in its code.
_WORDS = {"user": 872, "system": 8948, "assistant": 77091}
_MARKS = {
    "im_start_token": ("<|im_start|>", 151644),
    "eos_token": ("<|im_end|>", 151645),
    "vision_bos_token": ("<|vision_start|>", 151652),
    "vision_eos_token": ("<|vision_end|>", 151653),
    "image_token": ("<|image_pad|>", 151655),
    "video_token": ("<|video_pad|>", 151656),
    "audio_bos_token": ("<|audio_start|>", 151669),
    "audio_eos_token": ("<|audio_end|>", 151670),
    "audio_token": ("<|audio_pad|>", 151675),
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} : {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant :"
)


def _processor():
    """Each word is `w` and its number."""
    named = {number: word for word, number in [*_WORDS.items(), *_MARKS.values(), (":", 0)]}
    words = {named.get(number, f"w{number}"): number for number in range(_VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    marks = {name: text for name, (text, _) in _MARKS.items()}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=marks.pop("eos_token"), extra_special_tokens=marks
    )
    return transformers.Qwen3OmniMoeProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16),
        transformers.Qwen2VLVideoProcessor(patch_size=16),
        transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer,
        _TEMPLATE,
    )


def _config():
    layers = {
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
    }
    text = layers | {
        "mlp_only_layers": [0, 1],
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "shared_expert_intermediate_size": _WIDTH,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 4, 4]},
    }
    vision = {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}
    vision |= {"image_size": 768, "apply_vit_abs_pos_embed": True}  # Only vLLM reads these.
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "downsample_hidden_size": 8}
    thinker = {
        "text_config": text | {"vocab_size": _VOCABULARY},
        "vision_config": vision
        | dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), _WIDTH),
        "audio_config": audio | dict.fromkeys(("d_model", "encoder_ffn_dim", "output_dim"), _WIDTH),
        "vision_start_token_id": _MARKS["vision_bos_token"][1],
        "audio_start_token_id": _MARKS["audio_bos_token"][1],
        "audio_end_token_id": _MARKS["audio_eos_token"][1],
        "audio_token_id": _MARKS["audio_token"][1],
    }
    # The talker's last 1024 tokens are not codes. vllm-omni stops it at 2150.
    codec = ["pad_id", "bos_id", "eos_token_id", "nothink_id", "think_bos_id", "think_eos_id"]
    talker = {f"codec_{name}": number for number, name in enumerate(codec, 2148)} | {
        "text_config": text,
        "code_predictor_config": layers | {"num_code_groups": 16},
        "num_code_groups": 16,
        "thinker_hidden_size": _WIDTH,
        "accept_hidden_layer": 1,
        "spatial_merge_size": 2,
        "speaker_id": {"ethan": 2302},
    }
    return transformers.Qwen3OmniMoeConfig(
        thinker_config=thinker, talker_config=talker, code2wav_config=layers | {"decoder_dim": _WIDTH}
    )


def _model():
    model = transformers.Qwen3OmniMoeForConditionalGeneration(_config())
    for layer in model.talker.model.layers:  # transformers passes over the talker's `mlp_only_layers`.
        layer.mlp = Qwen3OmniMoeTalkerTextMLP(model.config.talker_config.text_config)
    # With the usual small weights, a stage's output would hardly depend on its input.
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5)
    return model.bfloat16()


if __name__ == "__main__":
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _model().save_pretrained(sys.argv[1])
    _processor().save_pretrained(sys.argv[1])
