"""A prefill process streams each layer of the KV cache to a decode process as soon as it is computed."""

import argparse
from typing import Any

import torch
from transformers import AutoTokenizer, DynamicCache

import towline
from prefill_decode import choose_model, continue_from, load, tokenize
from stages import compare, new_process, print_transfer


class StreamingCache(DynamicCache):
    def __init__(self, writer: towline.StreamWriter, config: Any) -> None:
        super().__init__(config=config)
        self._writer = writer

    def update(self, *arguments: Any, **keywords: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The model calls this once for each layer, in their order."""
        layer = super().update(*arguments, **keywords)
        self._writer.write(layer, timeout=300)
        return layer


@torch.inference_mode()
def decode(address: str, model_name: str, max_new_tokens: int) -> list[int]:
    model = load(model_name)
    with towline.Node(pool="256MiB") as node:
        *layers, first_token = towline.to_torch(list(node.read_stream(address, "request", timeout=300)))
        print_transfer(node.stats())
        return continue_from(model, layers, first_token, max_new_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What does a tugboat do?")
    parser.add_argument("--model")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    options = parser.parse_args()

    name, model = choose_model(options.model)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    prompt = tokenize(tokenizer, options.prompt)

    with towline.Node(pool="256MiB") as node, new_process() as decoder:
        answer = decoder.submit(decode, node.address, name, options.max_new_tokens)
        # With this small window, prefill runs only a few layers ahead of its reader.
        with node.open_stream("request", window="128KiB") as writer, torch.inference_mode():
            logits = model(prompt, cache=StreamingCache(writer, model.config), logits_to_keep=1).logits
            print(f"bytes moved during prefill: {sum(node.stats()['bytes_sent'].values())}", flush=True)
            writer.write(int(logits[0, -1].argmax()))
        tokens = answer.result()

    whole = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=options.max_new_tokens, do_sample=False
    )
    compare(tokenizer.decode(tokens, skip_special_tokens=True), tokens, whole[0, prompt.shape[1] :].tolist())


if __name__ == "__main__":
    main()
