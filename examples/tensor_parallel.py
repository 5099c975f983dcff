"""Generate from an int4 model that is split over the processes of torchrun.

torchrun --nproc-per-node 3 examples/tensor_parallel.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import qbackends

name = sys.argv[1]
split = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, distributed_config=split)
qbackends.apply(model, "int4")

tokenizer = AutoTokenizer.from_pretrained(name)
prompt = tokenizer("Monday, Tuesday, Wednesday, Thursday,", return_tensors="pt").to(model.device)
answer = model.generate(**prompt, max_new_tokens=8, do_sample=False)
if torch.distributed.get_rank() == 0:
    print(qbackends.report(model).summary())
    print(tokenizer.decode(answer[0]))
torch.distributed.destroy_process_group()
