"""Random models of Llama 7B's shape, made on the card, and ways to run and compare them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import qbackends

from .machine import BACKEND, DEVICE, REHEARSAL

WIDTH, MLP, HEADS, VOCABULARY = (128, 256, 2, 512) if REHEARSAL else (4096, 11008, 32, 32000)
DEPTH = 2 if REHEARSAL else 32


def llama(layers: int = 2, tied: bool = False) -> Any:
    """The same float16 weights each time."""
    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=MLP,
        num_attention_heads=HEADS,
        num_hidden_layers=layers,
        vocab_size=VOCABULARY,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def twin(model: Any) -> Any:
    """A copy in plain torch, with the quantized values."""
    return qbackends.dequantize(copy.deepcopy(model))


def prompt(length: int = 128, rows: int = 1, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (rows, length), generator=generator).to(DEVICE)


@torch.no_grad()
def logits(model: Any, ids: Tensor) -> Tensor:
    return model(ids, use_cache=False).logits.float()


def generate(model: Any, ids: Tensor, count: int, graphs: bool = False, **options: Any) -> Any:
    """Exactly ``count`` greedy tokens. On a card, a static cache makes transformers compile."""
    if graphs:
        options["cache_implementation"] = "static"
    if graphs and REHEARSAL:
        options["compile_config"] = transformers.CompileConfig(backend="aot_eager", mode=None)
        options["compile_config"]._compile_all_devices = True
    options |= {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)


def decode(model: Any, ids: Tensor, count: int, graphs: bool = False) -> tuple[Tensor, Tensor]:
    """The whole sequence, and the logits [1, count, vocabulary] that chose its new tokens."""
    output = generate(model, ids, count, graphs, return_dict_in_generate=True, output_logits=True)
    return output.sequences, torch.stack(output.logits, 1)


def error(actual: Tensor, expected: Tensor) -> float:
    """The size of the difference, relative to ``expected``. Unrelated values give 1.4."""
    assert actual.shape == expected.shape
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def decoding_error(model: Any, reference: Any, count: int = 16, graphs: bool = False) -> float:
    """The reference is given the same tokens, since rounding may settle a near tie either way."""
    sequence, found = decode(model, prompt(16), count, graphs)
    return error(found, logits(reference, sequence[:, :-1])[:, -count:])


def backends(model: Any) -> set[str | None]:
    """What serves the quantized layers now, after any fallback."""
    return {row.backend for row in qbackends.report(model).layers if row.scheme}


def assert_same(loaded: Any, model: Any) -> None:
    """``loaded`` is wholly on the card, and gives the logits of ``model`` bit for bit."""
    assert {tensor.device for tensor in (*loaded.parameters(), *loaded.buffers())} == {DEVICE}
    # No checkpoint holds these, and their last bit depends on the device that computed them.
    theirs, ours = loaded.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq
    torch.testing.assert_close(theirs, ours)
    theirs.copy_(ours)
    torch.testing.assert_close(logits(loaded, prompt()), logits(model, prompt()), rtol=0, atol=0)
    assert backends(loaded) == {BACKEND}


@contextmanager
def replays() -> Iterator[list[None]]:
    """A list that grows by one each time that a CUDA graph is replayed."""
    seen: list[None] = []
    replay = torch.cuda.CUDAGraph.replay

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        seen.append(None)
        replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        yield seen
