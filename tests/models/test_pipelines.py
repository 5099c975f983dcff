"""Real BERT, ViT and Whisper weights through ``pipeline``, beside their float answers."""

import re

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import qbackends
from helpers import layers

SCHEMES = ["int8", pytest.param("int4-g32", marks=pytest.mark.slow)]
SENTENCE = "The weather is very nice today, so we will walk to the station."


def before_and_after(task, name, scheme, count, inputs, **options):
    pipe = transformers.pipeline(task, name, dtype=torch.float32, device="cpu")
    before = pipe(inputs, **options)
    qbackends.apply(pipe.model, scheme)
    assert len(layers(pipe.model)) == count
    return before, pipe(inputs, **options)


def close(ours, theirs, scheme):
    return ours["score"] == pytest.approx(theirs["score"], abs=0.03 if scheme == "int8" else 0.15)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_bert_fills_masks(scheme):
    answers = {
        "The capital of Italy is [MASK].": "rome",
        "It rained for seven days in a [MASK].": "row",
        "She drank a [MASK] of tea and went to bed.": "cup",
    }
    before, after = before_and_after(
        "fill-mask", "google-bert/bert-base-uncased", scheme, 74, list(answers), batch_size=3
    )
    for results in (before, after):
        assert [guesses[0]["token_str"] for guesses in results] == list(answers.values())
    assert all(close(a[0], b[0], scheme) for a, b in zip(after, before, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_vit_classifies_a_photograph(scheme):
    # The US Navy's portrait of Grace Hopper, which is in the public domain.
    cbook = pytest.importorskip("matplotlib.cbook")
    path = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    before, after = before_and_after(
        "image-classification", "google/vit-base-patch16-224", scheme, 73, path
    )
    assert after[0]["label"] == "military uniform"
    assert close(after[0], before[0], scheme)


@pytest.fixture(scope="module")
def speech():
    """SENTENCE at 16 kHz, from a synthetic voice trained on the public-domain LJ Speech."""
    piper = pytest.importorskip("piper")
    stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", name) for name in (stem, f"{stem}.json")]
    voice = piper.PiperVoice.load(*files)
    steady = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    wave = np.concatenate([part.audio_float_array for part in voice.synthesize(SENTENCE, steady)])
    length = len(wave) * 16000 // voice.config.sample_rate
    return (np.fft.irfft(np.fft.rfft(wave), length) * length / len(wave)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
def test_whisper_transcribes(scheme, speech):
    def words(text):
        return re.findall(r"\w+", text.lower())

    options = {"language": "en", "task": "transcribe", "num_beams": 1}
    before, after = before_and_after(
        "automatic-speech-recognition",
        "openai/whisper-tiny",
        scheme,
        65,
        speech,
        generate_kwargs=options,
    )
    assert words(after["text"]) == words(before["text"]) == words(SENTENCE)
