"""A source around a skeleton that transformers has already built."""

import copy

import pytest
import torch
from transformers.initialization import no_tie_weights

import qbackends
from qbackends.checkpoints.checkpoint import Checkpoint
from qbackends.checkpoints.load import assemble
from qbackends.checkpoints.source import Source
from qbackends.selection import Selector


@pytest.mark.parametrize("tied", [False, True])
def test_a_skeleton_from_transformers_is_filled_in_place(tiny, logits, tmp_path, tied):
    model = tiny(tie_word_embeddings=tied)
    config = copy.deepcopy(model.config)
    config.dtype = torch.float32
    qbackends.apply(model, "int8", backend="reference")
    qbackends.save(model, tmp_path, "qbackends")
    with torch.device("meta"), no_tie_weights():  # as from_pretrained builds it
        skeleton = type(model)(config)
    source = Source(Checkpoint(tmp_path), "auto", torch.device("cpu"), skeleton, in_place=True)
    assert assemble(source, Selector.of("reference")) is skeleton
    assert type(skeleton.get_input_embeddings()) is type(model.get_input_embeddings())
    assert torch.equal(logits(skeleton), logits(model))
