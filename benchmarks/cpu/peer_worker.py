"""One peer at one setting: ``python peer_worker.py PEER FOLDER THREADS SETTINGS``, from peers.py.

Each line of input is JSON: a prompt's token ids, and a count. Each line of output has the seconds
to the first token, the seconds for that many more, and the tokens.
"""

import json
import os
import re
import sys
from time import perf_counter

import numpy as np


def timed(step, ids, count):
    """``step`` takes tokens and the position of the first, and gives the next token."""
    start = perf_counter()
    tokens = [step(ids, 0)]
    middle = perf_counter()
    for position in range(len(ids), len(ids) + count):
        tokens.append(step(tokens[-1:], position))
    return middle - start, perf_counter() - middle, tokens


def ik_llama(folder, threads, flash_attention):
    from ik_llama_cpp import _ctypes_api as api  # its Llama class cannot ask for repacking

    api.llama_backend_init()
    settings = api.llama_model_default_params()
    settings.repack_tensors, settings.use_mmap = True, False
    settings.flash_attn = flash_attention
    model = api.llama_model_load_from_file(f"{folder}/Q4_0.gguf".encode(), settings)
    if not model:
        raise RuntimeError(f"ik_llama.cpp could not load {folder}")
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def chat(ids, count):
        settings = api.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_ctx = settings.n_batch = len(ids) + count + 256
        settings.flash_attn = flash_attention
        context = api.llama_init_from_model(model, settings)

        def step(tokens, position):
            array = (api.llama_token * len(tokens))(*tokens)
            batch = api.llama_batch(len(tokens), array, all_pos_0=position, all_pos_1=1)
            if status := api.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            logits = api.llama_get_logits_ith(context, -1)
            return int(np.ctypeslib.as_array(logits, (vocabulary,)).argmax())

        step(ids[:2], 0)  # a new context is slow the first time
        api.llama_kv_cache_clear(context)
        found = timed(step, ids, count)
        api.llama_free(context)
        return found

    return chat


def mistral(folder, threads):
    os.environ["RAYON_NUM_THREADS"] = os.environ["CANDLE_NUM_THREADS"] = str(threads)
    import mistralrs
    import tokenizers

    which = mistralrs.Which.Plain(folder, from_uqff="model-0.uqff", dtype=mistralrs.ModelDType.F32)
    runner = mistralrs.Runner(which, prefix_cache_n=0, token_source="none")
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    words = sorted(word for word in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4}", word))

    def chat(ids, count):
        # It takes only text, and the text of random tokens splits into others. Whole words do not.
        text = tokenizer.decode(ids, skip_special_tokens=False)
        if tokenizer.encode(text).ids != ids:
            text = "".join(words[token % len(words)] for token in ids).replace("Ġ", " ")
        options = {"max_tokens": count + 1, "temperature": 0, "top_k": 1, "ignore_eos": True}
        request = mistralrs.CompletionRequest(text, "default", **options)
        answer = runner.send_completion_request(request)
        used = answer.usage
        assert (used.prompt_tokens, used.completion_tokens) == (len(ids), count + 1), used
        tokens = tokenizer.encode(answer.choices[0].text).ids
        return used.total_prompt_time_sec, used.total_completion_time_sec, tokens

    return chat


def openvino(folder, threads, **properties):
    import openvino as ov
    import openvino_genai as genai

    if properties["ATTENTION_BACKEND"] == "PA":
        properties["scheduler_config"] = scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, sys.maxsize
    pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads, **properties)

    def chat(ids, count):
        settings = genai.GenerationConfig(max_new_tokens=count + 1, ignore_eos=True)
        start = perf_counter()
        answer = pipeline.generate(ov.Tensor(np.array([ids])), settings)
        total, first = perf_counter() - start, answer.perf_metrics.get_ttft().mean / 1000
        assert len(answer.tokens[0]) == count + 1
        return first, total - first, answer.tokens[0]

    return chat


def onnxruntime(folder, threads):
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    decoder = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": decoder}}))
    model = genai.Model(config)

    def chat(ids, count):
        settings, length = genai.GeneratorParams(model), len(ids) + count + 1
        settings.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, settings)

        def step(tokens, position):
            if position == 0:  # it feeds its own tokens back
                generator.append_tokens(tokens)
            generator.generate_next_token()
            return int(generator.get_next_tokens()[0])

        return timed(step, ids, count)

    return chat


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print
    peer, folder, threads, settings = sys.argv[1:]
    chat = globals()[peer](folder, int(threads), **json.loads(settings))
    for line in sys.stdin:
        print(json.dumps(chat(*json.loads(line))), file=answers, flush=True)
