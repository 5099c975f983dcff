"""llama.cpp as a contender: a transformers Llama, written as GGUF and quantized by llama.cpp."""

import ctypes
import platform
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

INSTALLED = bool(find_spec("llama_cpp") and find_spec("gguf"))
EXCUSE = None if INSTALLED else "llama-cpp-python and gguf are not both installed"
if INSTALLED:
    import gguf
    import llama_cpp as api

    _quiet = api.llama_log_callback(lambda *_: None)
    api.llama_log_set(_quiet, None)
    api.llama_backend_init()

# llama.cpp's names for the vector instructions that matter, and Linux's.
FEATURES = {
    "AVX2": "avx2",
    "FMA": "fma",
    "F16C": "f16c",
    "AVX_VNNI": "avx_vnni",
    "AVX512": "avx512f",
    "AVX512_VNNI": "avx512_vnni",
    "NEON": "asimd",
    "DOTPROD": "asimddp",
}


def describe():
    """The build, as a sentence. Raises if it leaves out an instruction set that this CPU has."""
    built = api.llama_print_system_info().decode().replace(":", "|").split("|")
    used = [part.split("=")[0].strip() for part in built if part.strip().endswith("= 1")]
    flags = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else []
    if unused := [name for name, flag in FEATURES.items() if flag in flags and name not in used]:
        raise RuntimeError(f"llama.cpp was built without {unused}. Build it on this machine.")
    return f"llama.cpp is from llama-cpp-python {api.__version__}, built with {', '.join(used)}."


def write_gguf(model, path):
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, value in model.named_parameters():
        value = value.detach().half() if value.ndim == 2 else value.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            value = value.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), value.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def contenders(model, folder, kinds=("Q4_0", "Q8_0")):
    """name -> Llama, or nothing if llama.cpp is not installed."""
    found = {}
    for kind, path in quantized_files(model, folder, kinds).items():
        found[f"llama.cpp {kind}"] = Llama(path, model.config.vocab_size)
        path.unlink()  # the mapping outlives the name
    return found


def quantized_files(model, folder, kinds):
    """kind -> path, or nothing if llama.cpp is not installed."""
    if not INSTALLED:
        return {}
    describe()
    source, found = folder / "float16.gguf", {kind: folder / f"{kind}.gguf" for kind in kinds}
    write_gguf(model, source)
    for kind, path in found.items():
        settings = api.llama_model_quantize_default_params()
        settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if api.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantize the model to {kind}")
    source.unlink()
    return found


class Llama:
    """With torch's number of threads, called straight through its C interface."""

    def __init__(self, path, vocabulary):
        self.vocabulary = vocabulary
        self.chats = [partial(self.chat, flash_attention=is_on) for is_on in (False, True)]
        self.model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        settings = api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.n_ctx = 512
        self.context = api.llama_init_from_model(self.model, settings)

    def weight_bytes(self):
        return api.llama_model_size(self.model)

    def logits(self, ids):
        api.llama_memory_clear(api.llama_get_memory(self.context), False)
        count = ids.shape[1]
        tokens, wanted = (api.llama_token * count)(*ids[0].tolist()), (ctypes.c_int8 * count)()
        wanted[:] = [True] * count
        batch = api.llama_batch_get_one(tokens, count)
        batch.logits = wanted
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        found = np.ctypeslib.as_array(api.llama_get_logits(self.context), (count, self.vocabulary))
        return torch.from_numpy(found.copy())

    def chat(self, prompts, count, flash_attention):
        """The seconds for the prompts, and for ``count`` more tokens each, as llama-batched-bench
        runs them: all users in one batch, in a context of just the size that they need."""
        users, length = prompts.shape
        settings = api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.n_ctx, settings.n_seq_max = users * (length + count + 256), users
        settings.n_batch = max(settings.n_batch, users * length)
        settings.flash_attn_type = int(flash_attention)
        context = api.llama_init_from_model(self.model, settings)
        batch = api.llama_batch_init(users * length, 0, 1)

        def step(rows, position):
            batch.n_tokens = users * len(rows[0])
            for at, (user, index) in enumerate(np.ndindex(users, len(rows[0]))):
                batch.token[at], batch.pos[at] = rows[user][index], position + index
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, user
                batch.logits[at] = index == len(rows[0]) - 1
            if status := api.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            logits = np.ctypeslib.as_array(api.llama_get_logits(context), (users, self.vocabulary))
            return logits.argmax(axis=1)[:, None].tolist()

        step(prompts[:, :2].tolist(), 0)  # a new context is slow the first time
        api.llama_memory_clear(api.llama_get_memory(context), False)
        start = time.perf_counter()
        tokens = step(prompts.tolist(), 0)
        middle = time.perf_counter()
        for position in range(length, length + count):
            tokens = step(tokens, position)
        end = time.perf_counter()
        api.llama_batch_free(batch)
        api.llama_free(context)
        return middle - start, end - middle
