"""DINOv2 encodes images and pushes each result to two ranks, which cache it: a repeat moves no bytes."""

import argparse
import functools
import hashlib
import sys
from typing import Any

import torch
import transformers

import towline
from stages import new_process

RANKS = 2
SIDE = 224
PATTERNS = ("rings", "stripes", "checks")
# The statistics of ImageNet, which DINOv2's inputs were normalised with.
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def draw(pattern: str) -> torch.Tensor:
    """An RGB image of bytes, channels first."""
    y, x = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    bands = {
        "rings": torch.hypot(x - SIDE / 2, y - SIDE / 2) // 16,
        "stripes": (x + y) // 24,
        "checks": x // 32 + y // 32,
    }
    return torch.stack([bands[pattern] % 2 * 255, x, y]).to(torch.uint8)


@torch.inference_mode()
def encode(model: Any, image: torch.Tensor) -> Any:
    """The class token, and then a token for each patch."""
    return model((image / 255 - MEAN).div(DEVIATION)[None]).last_hidden_state[0]


def score(states: torch.Tensor, rank: int) -> list[float]:
    """A rank's work: how much each patch in its share resembles the whole image."""
    return torch.cosine_similarity(states[1:].chunk(RANKS)[rank], states[:1]).tolist()


@functools.cache
def rank_node() -> towline.Node:
    """The node of a rank's process. It outlives each call, and so does its cache."""
    torch.set_num_threads(1)
    return towline.Node(pool="64MiB")


def rank_address() -> str:
    return rank_node().address


def stand_for(addresses: list[str]) -> None:
    rank_node().ranks = addresses


def consume(key: str, rank: int) -> tuple[list[float], int]:
    """The scores of one request, and all the bytes that this rank has received so far."""
    node = rank_node()
    return score(node.take(key).torch(), rank), sum(node.stats()["bytes_received"].values())


def compare(scores: list[float], expected: list[float]) -> None:
    for label, values in ("two ranks:  ", scores), ("one process:", expected):
        print(label, torch.tensor(values).topk(8).indices.tolist())
    if scores != expected:
        sys.exit("The scores differ.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", default=["rings", "stripes", "rings"], help=", ".join(PATTERNS))
    parser.add_argument("--model", default="facebook/dinov2-small")
    options = parser.parse_args()
    if unknown := set(options.images) - set(PATTERNS):
        parser.error(f"cannot draw {', '.join(sorted(unknown))}; choose from {', '.join(PATTERNS)}")

    # The thread count decides how sums round, so all processes must agree on it.
    torch.set_num_threads(1)
    model = transformers.AutoModel.from_pretrained(options.model, dtype=torch.float32)
    print(f"model: {options.model}", flush=True)

    with new_process() as first, new_process() as second, towline.Node(pool="64MiB") as node:
        ranks = first, second
        # Nodes choose their own ports, so the list of ranks exists only once all have bound.
        addresses = [call.result() for call in [process.submit(rank_address) for process in ranks]]
        first.submit(stand_for, addresses).result()

        encoded: dict[str, torch.Tensor] = {}
        received = [0] * RANKS
        for number, pattern in enumerate(options.images):
            key, image = f"request-{number}", draw(pattern)
            # The model is part of the name, as another would encode the same pixels differently.
            content = f"{options.model}:{hashlib.sha256(image.numpy().tobytes()).hexdigest()}"
            if content not in encoded:
                encoded[content] = encode(model, image)
            # One address is enough: the node there names the other ranks.
            outcomes = node.push(addresses[0], key, encoded[content], content=content, copy=False).result()

            print(f"\nimage: {pattern}")
            scores = []
            for rank, process in enumerate(ranks):
                share, total = process.submit(consume, key, rank).result()
                print(f"rank {rank}: {outcomes[addresses[rank]]}, {total - received[rank]} bytes moved")
                received[rank] = total
                scores += share
            alone = encode(model, image)
            compare(scores, [value for rank in range(RANKS) for value in score(alone, rank)])


if __name__ == "__main__":
    main()
