"""A trainer offers GPT-2's weights once, and each of two workers reads its own shard of them in place."""

import argparse
from typing import Any

import torch

import gpt2_worker
import towline
from stages import compare, new_process

MODEL = "openai-community/gpt2"
PROMPT, LESSON = "The tugboat", " moves tensors between processes, all night long."
NEW_TOKENS = 8


def offer(node: towline.Node, model: Any, version: int) -> towline.Op:
    weights = model.transformer.state_dict()
    for name in weights:
        if (
            ".c_attn." in name
        ):  # Queries, keys and values get a dimension, so that one slice has a worker's heads.
            weights[name] = weights[name].unflatten(-1, (3, -1))
    return node.put(f"weights-{version}", weights, copy=False, readers=None, ttl=None)


def train(model: Any, text: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)
    for _ in range(3):
        model(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: PLC0415 - the workers need none of it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", choices=["tensor", "pipeline"], default="tensor")
    options = parser.parse_args()

    torch.set_num_threads(1)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(PROMPT)
    print(f"model bytes: {sum(weight.nbytes for weight in model.parameters())}")

    with towline.Node(pool=0) as node, new_process() as first, new_process() as second:
        workers = first, second
        starting = [
            worker.submit(gpt2_worker.start, rank, options.shard) for rank, worker in enumerate(workers)
        ]
        addresses = [one.result() for one in starting]
        for version in range(2):
            if version > 0:
                train(model, torch.tensor([tokenizer.encode(PROMPT + LESSON)]))
            weights = offer(node, model, version)
            for update in [
                worker.submit(gpt2_worker.update, node.address, f"weights-{version}") for worker in workers
            ]:
                print(f"bytes moved: {update.result()}")
            weights.cancel()  # From here on the trainer may change them.

            partners = zip(workers, reversed(addresses), strict=True)
            answers = [
                worker.submit(gpt2_worker.generate, other, prompt, NEW_TOKENS) for worker, other in partners
            ]
            whole = model.generate(
                torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0
            )
            tokens, _ = (answer.result() for answer in answers)
            compare(tokenizer.decode(tokens), tokens, whole[0, len(prompt) :].tolist())


if __name__ == "__main__":
    main()
