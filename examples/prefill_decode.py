"""A prefill process hands each prompt's KV cache to a decode process, which never sees the prompt."""

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import towline
from stages import compare, in_new_process, print_transfer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK_MODEL = "openai-community/gpt2"


def load(name: str) -> Any:
    # The dtype and the thread count decide how sums round, so both processes must agree on them.
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.inference_mode()
def prefill(node: towline.Node, key: str, model: Any, prompt: torch.Tensor, max_new_tokens: int) -> None:
    output = model(prompt, use_cache=True, logits_to_keep=1)
    request = {
        "cache": [(layer.keys, layer.values) for layer in output.cache.layers],
        "first_token": int(output.logits[0, -1].argmax()),
        "max_new_tokens": max_new_tokens,
    }
    node.put(key, request)


def continue_from(model: Any, layers: Any, first_token: int, max_new_tokens: int) -> list[int]:
    stop = model.generation_config.eos_token_id
    stop_tokens = stop if isinstance(stop, list) else [stop]
    cache, tokens = DynamicCache(layers, config=model.config), [first_token]
    while len(tokens) < max_new_tokens and tokens[-1] not in stop_tokens:
        logits = model(torch.tensor([tokens[-1:]]), cache=cache, use_cache=True).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


@torch.inference_mode()
def decode(address: str, keys: list[str], model_name: str) -> list[list[int]]:
    model = load(model_name)
    answers = []
    with towline.Node(pool="256MiB") as node:
        for key in keys:
            request = towline.to_torch(node.get(address, key))
            answers.append(
                continue_from(model, request["cache"], request["first_token"], request["max_new_tokens"])
            )
        print_transfer(node.stats())
    return answers


def choose_model(name: str | None) -> tuple[str, Any]:
    if name:
        return name, load(name)
    try:
        return DEFAULT_MODEL, load(DEFAULT_MODEL)
    except OSError as error:
        print(f"Using {FALLBACK_MODEL}, as {DEFAULT_MODEL} cannot be fetched: {error}", file=sys.stderr)
        return FALLBACK_MODEL, load(FALLBACK_MODEL)


def tokenize(tokenizer: Any, text: str) -> torch.Tensor:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        return torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
    return torch.tensor([tokenizer.encode(text)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["What does a tugboat do?"])
    parser.add_argument("--model", help=f"default: {DEFAULT_MODEL}, else {FALLBACK_MODEL}")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    options = parser.parse_args()

    name, model = choose_model(options.model)
    print(f"model: {name}", flush=True)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    prompts = {f"request-{n}": tokenize(tokenizer, text) for n, text in enumerate(options.prompts)}

    with towline.Node(pool="256MiB") as node:
        for key, prompt in prompts.items():
            prefill(node, key, model, prompt, options.max_new_tokens)
        answers = in_new_process(decode, node.address, list(prompts), name)

    for prompt, tokens in zip(prompts.values(), answers, strict=True):
        whole = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=options.max_new_tokens,
            do_sample=False,
        )
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        compare(text, tokens, whole[0, prompt.shape[1] :].tolist())


if __name__ == "__main__":
    main()
