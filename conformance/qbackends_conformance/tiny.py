"""Tiny random transformers models on the backend, each with a float twin to judge it by."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import qbackends
from qbackends import LayerSpec, Scheme, tolerance
from qbackends.nn import float_layers

from .bench import within
from .subject import Failure, Subject, require, resized

FAMILIES = ("llama", "gpt_neox", "glm", "codegen", "gpt2", "qwen2", "t5")


def build(family: str, width: int = 64, layers: int = 2, seed: int = 0) -> Any:
    """A float model whose weights keep activations near 1, so that every layer matters."""
    try:
        import transformers
    except ImportError:
        pytest.skip("it needs transformers: pip install transformers")
    sizes: dict[str, Any] = {"hidden_size": width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "vocab_size": 4 * width, "initializer_range": width**-0.5}
    sizes |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    decoder = {"intermediate_size": 2 * width, "num_key_value_heads": 2, "head_dim": width // 4}
    sizes |= {
        "gpt_neox": {"intermediate_size": 2 * width},
        "codegen": {"rotary_dim": 8, "n_positions": 128},
        "gpt2": {"n_positions": 128},
        "qwen2": {**decoder, "tie_word_embeddings": True},
        "t5": {"d_ff": 2 * width, "d_kv": width // 4, "num_decoder_layers": layers},
    }.get(family, decoder)
    config = transformers.AutoConfig.for_model(family, **sizes)
    kind = "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = getattr(transformers, kind).from_config(config).eval()
    if family == "t5":
        model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 0
    return model


class Tiny:
    """``model`` runs every layer that the backend accepts on it. ``twin`` is float32 throughout."""

    def __init__(self, subject: Subject, base: LayerSpec, family: str = "llama") -> None:
        self.subject, self.base, self.family = subject, base, family
        self.name = f"{family} in {base.scheme}, {str(base.dtype).removeprefix('torch.')}"
        subject.doing(f"{self.name}, apply", 4)
        square = subject.near(base, *[subject.pick(128, 64)] * 2)
        width = -(-max(square.in_features, square.out_features) // 32) * 32
        layers = subject.pick(2 if width <= 256 else 1, 1)
        self.original = build(family, width, layers, subject.seed).to(base.device, base.dtype)
        self.model, self.twin = self.quantized(), copy.deepcopy(self.original).float()
        self.weights = {name: layer.unpack() for name, layer in self.layers().items()}
        for name, layer in self.layers().items():
            float_layers.matrix(self.twin.get_submodule(name)).data.copy_(layer.dequantize())
        # Rounding compounds through a model, so these bounds are coarse: ``watched`` is exact.
        rounds = subject.backend.activation_bits is not None or base.dtype != torch.float32
        self.slack = 0.12 if rounds else 2e-3

    def quantized(self) -> Any:
        """A new quantized copy, never called."""
        model = copy.deepcopy(self.original)
        head = self._scheme("", model.get_output_embeddings())
        return qbackends.apply(model, self._scheme, backend=self.subject.backend, head=head)

    def _scheme(self, name: str, module: nn.Module) -> Scheme | None:
        outputs, inputs = float_layers.matrix(module).shape
        accepted = self.subject.accepts(resized(self.base, inputs, outputs))
        return self.base.scheme if accepted else None

    def layers(self, model: nn.Module | None = None) -> dict[str, qbackends.Linear]:
        modules = (model or self.model).named_modules()
        return {name: module for name, module in modules if isinstance(module, qbackends.Linear)}

    def ids(self, batch: int, length: int, seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(1000 * self.subject.seed + seed)
        ids = torch.randint(2, self.twin.config.vocab_size, (batch, length), generator=generator)
        return ids.to(self.base.device)

    @contextmanager
    def watched(self, what: str) -> Iterator[None]:
        """Count a case, in which each layer's result is checked on the input that it really got."""
        self.subject.case(f"{self.name}, {what}", 2)
        layers = self.layers()
        hooks = [m.register_forward_hook(partial(self._watch, name)) for name, m in layers.items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        for name, layer in layers.items():
            require(layer.backend == self.subject.backend.name, f"{name} fell to {layer.backend}")

    def _watch(self, name: str, layer: nn.Linear, inputs: tuple[Tensor], y: Tensor) -> None:
        x, bits = inputs[0].reshape(-1, layer.in_features), self.subject.backend.activation_bits
        exact, bound = tolerance.expected(x, self.weights[name], bits)
        if layer.bias is not None:
            exact += layer.bias.detach().cpu()
            bound += exact.abs() * torch.finfo(y.dtype).eps
        try:
            within(y.reshape(-1, layer.out_features), exact, bound)
        except Failure as error:
            raise Failure(f"in {name}, for {len(x)} rows, {error}") from None

    def logits(self, model: Any, ids: Tensor) -> Tensor:
        decoder = {"decoder_input_ids": ids} if self.family == "t5" else {}
        logits: Tensor = model(input_ids=ids, **decoder).logits
        return logits

    def close(self, found: Tensor, wanted: Tensor, what: str = "logits") -> None:
        """Each vector along the last dimension is near the twin's, relative to its length."""
        require(found.shape == wanted.shape, f"the {what} have shape {list(found.shape)}")
        error = float(((found.float() - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())
        require(
            error <= self.slack,
            f"the {what} are {error:.2%} from the float twin's, and {self.slack:.1%} is allowed",
        )

    def generate(self, ids: Tensor, model: Any = None, **options: Any) -> Any:
        """Greedy unless ``options`` say otherwise. Zeros in ``ids`` are padding."""
        options = {"do_sample": False, "max_new_tokens": self.subject.pick(6, 2), **options}
        return (model or self.model).generate(
            ids,
            attention_mask=(ids != 0).long(),
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )

    def forced(self, ids: Tensor, sequences: Tensor) -> tuple[Tensor, Tensor]:
        """The new tokens [batch, n], and the twin's logits for each, given those before it."""
        if self.family == "t5":
            return sequences[:, 1:], self.twin(ids, decoder_input_ids=sequences[:, :-1]).logits
        new, rows = sequences[:, ids.shape[1] :], []
        for prompt, tokens in zip(ids, new, strict=True):
            alone = torch.cat([prompt[prompt != 0], tokens[:-1]]).unsqueeze(0)
            rows.append(self.twin(alone).logits[0, -len(tokens) :])
        return new, torch.stack(rows)

    def judge(self, ids: Tensor, output: Any, *, greedy: bool = True) -> None:
        """Each step's logits are the twin's, and a greedy token is its choice or all but tied."""
        tokens, wanted = self.forced(ids, output.sequences)
        self.close(torch.stack(output.logits, dim=1), wanted, "logits of the generated tokens")
        behind = wanted.amax(-1) - wanted.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
        if greedy and bool((behind > 4 * self.slack * wanted.std(-1)).any()):
            raise Failure(f"it generated {tokens.tolist()}, not {wanted.argmax(-1).tolist()}")


def models(subject: Subject, family: str = "llama", turn: int = 0) -> Iterator[Tiny]:
    """The model in one accepted scheme, chosen by ``turn``; with --full, in each."""
    bases = subject.families()
    for base in subject.pick(bases[turn % max(len(bases), 1) :][:1], bases[-1:], bases):
        if (tiny := Tiny(subject, base, family)).layers():
            yield tiny
