"""Small models with random weights, for the kinds of attention that no small trained model has."""

import subprocess
import sys

_SMALL = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
CONFIGS = {
    "mla": {
        "model_type": "deepseek_v2",
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 4,
        "q_lora_rank": 64,
    },
    "window": {
        "model_type": "gemma3_text",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "tie_word_embeddings": False,
    },
}


def make(name, folder):
    """In a process of its own, so that this one stays small."""
    subprocess.run([sys.executable, "-m", __name__, name, folder], check=True)


if __name__ == "__main__":
    import torch
    import transformers

    torch.manual_seed(0)
    # With the usual small weights, the next token would hardly depend on the context.
    config = transformers.AutoConfig.for_model(**_SMALL, **CONFIGS[sys.argv[1]], initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[2])
