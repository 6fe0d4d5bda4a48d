"""Whisper's encoder feeds its decoder in another process, which never hears the audio."""

import argparse
import io
import shutil
import subprocess
import sys
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.modeling_outputs import BaseModelOutput

import towline
from stages import compare, in_new_process, print_transfer

SAMPLE_RATE = 16_000
MAX_SECONDS = 30


def load(name: str) -> Any:
    # The dtype and the thread count decide how sums round, so both processes must agree on them.
    torch.set_num_threads(1)
    return WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)


@torch.inference_mode()
def encode(node: towline.Node, key: str, model: Any, features: torch.Tensor, language: str) -> None:
    states = model.get_encoder()(features).last_hidden_state
    # Nothing changes the states from here on, so the decoder can read them where they are.
    node.put(key, {"states": states, "language": language}, copy=False)


@torch.inference_mode()
def decode(address: str, keys: list[str], model_name: str) -> list[list[int]]:
    model = load(model_name)
    transcripts = []
    with towline.Node(pool="64MiB") as node:
        for key in keys:
            clip = node.get(address, key)
            encoded = BaseModelOutput(last_hidden_state=clip["states"].torch())
            transcripts.append(model.generate(encoder_outputs=encoded, language=clip["language"])[0].tolist())
        print_transfer(node.stats())
    return transcripts


def speak(text: str) -> bytes:
    if not shutil.which("espeak-ng"):
        sys.exit("Name a WAV file, or install espeak-ng to have a sentence spoken.")
    return subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text])


def samples(wav: bytes) -> NDArray[np.float64]:
    """The sound in a WAV file as Whisper takes it: one channel at 16 kHz, between -1 and 1."""
    with wave.open(io.BytesIO(wav)) as file:
        if file.getsampwidth() != 2:
            sys.exit("The audio must be 16-bit PCM.")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        seconds = len(frames) / file.getframerate()
    if not 0 < seconds <= MAX_SECONDS:
        sys.exit(f"The audio lasts {seconds:.1f} s, and Whisper takes more than 0 and up to {MAX_SECONDS}.")
    spectrum = np.fft.rfft(frames.mean(axis=1) / 2**15, norm="forward")
    return np.fft.irfft(spectrum, round(seconds * SAMPLE_RATE), norm="forward")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wavs", nargs="*", type=Path, help="default: a sentence spoken by espeak-ng")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    options = parser.parse_args()

    wavs = [path.read_bytes() for path in options.wavs] or [speak("The ship is waiting for the morning.")]
    sounds = [samples(wav) for wav in wavs]
    model = load(options.model)
    print(f"model: {options.model}", flush=True)
    processor: Any = WhisperProcessor.from_pretrained(options.model)
    clips = {
        f"clip-{n}": processor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        for n, sound in enumerate(sounds)
    }

    with towline.Node(pool="64MiB") as node:
        for key, features in clips.items():
            encode(node, key, model, features, options.language)
        transcripts = in_new_process(decode, node.address, list(clips), options.model)

    for features, tokens in zip(clips.values(), transcripts, strict=True):
        expected = model.generate(features, language=options.language)[0].tolist()
        compare(processor.decode(tokens, skip_special_tokens=True), tokens, expected)


if __name__ == "__main__":
    main()
