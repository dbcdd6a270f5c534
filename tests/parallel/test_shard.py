"""Shards give the whole model's results."""

import pytest
import torch
import transformers
from torch import nn

from orchestrator import Orchestrator, UsageError
from orchestrator_workers.parallel.plan import lay_out
from orchestrator_workers.parallel.shard import Shard
from support import saved, tiny


class EveryStyle(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.columns = nn.Embedding(11, 5, padding_idx=9), nn.Embedding(11, 5)
        self.packed, self.down = nn.Linear(5, 14), nn.Linear(7, 5)
        self.wide, self.narrow = nn.Linear(5, 7), nn.Linear(7, 3)

    def forward(self, ids):
        gate, value = self.packed(self.rows(ids) + self.columns(ids)).chunk(2, -1)
        return self.narrow(self.wide(self.down(gate.sigmoid() * value)).softmax(-1))


PLAN = {
    "rows": "embedding_rowwise",
    "columns": "embedding_colwise",
    "packed": "packed_colwise",
    "down": "rowwise",
    "wide": "colwise_gather_output",
    "narrow": "rowwise_split_input",
}


def test_every_style_on_sizes_that_tp_does_not_divide(device):
    torch.manual_seed(0)
    model, ids = EveryStyle().eval(), torch.arange(11)[None]
    with Orchestrator(model, tp=2, tp_plan=PLAN, device=device) as ranks:
        step = ranks.capture((ids,), strict=True)
        torch.testing.assert_close(step(ids.flip(1)), model(ids.flip(1)))


def test_bert_has_a_plan_of_ours(device, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 51, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=50, initializer_range=0.2, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    example = {"input_ids": torch.randint(50, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.long)}
    other = {
        "input_ids": torch.randint(50, (2, 9)),
        "attention_mask": (torch.arange(9) < torch.tensor([[4], [9]])).long(),
    }
    with Orchestrator(saved(model, tmp_path), tp=2, device=device) as ranks:
        step = ranks.capture(example)
        torch.testing.assert_close(step(**other).logits, model(**other).logits, atol=1e-4, rtol=1e-4)
        assert [(bucket.mode, bucket.hits) for bucket in step.buckets] == [("full", 1)]
        widths = ranks.apply(lambda m: m.bert.encoder.layer[0].attention.output.dense.weight.shape[1])
        assert widths == {"rank_0": 32, "rank_1": 16}


@pytest.fixture
def shard():
    model = tiny("llama", tie_word_embeddings=True).requires_grad_(False)
    shard = Shard(model, lay_out(model, None, 2), 1)
    shard.slice(lambda name, whole: whole, lambda part, old: part.clone())
    return shard


def test_an_update_reaches_the_slice_of_every_tied_name_in_place(shard):
    head, whole = shard.model.lm_head.weight, torch.randn(211, 96)
    assert head is shard.model.model.embed_tokens.weight
    shard.update({"model.embed_tokens.weight": whole}, dry_run=True)
    assert not torch.equal(head, whole[106:])
    shard.update({"model.embed_tokens.weight": whole}, dry_run=False)
    assert torch.equal(head, whole[106:])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"head.weight": torch.zeros(1)}, "does not have"),
        ({"lm_head.weight": torch.zeros(105, 96)}, r"not torch.float32\[211, 96\]"),
        ({"model.norm.weight": torch.full([96], torch.nan)}, "NaN"),
        ({"lm_head.weight": torch.zeros(211, 96), "model.embed_tokens.weight": torch.ones(211, 96)}, "tied"),
    ],
    ids=["name", "shape", "nan", "tied"],
)
def test_a_bad_update_is_refused(shard, weights, message):
    with pytest.raises(UsageError, match=message):
        shard.update(weights, dry_run=True)
