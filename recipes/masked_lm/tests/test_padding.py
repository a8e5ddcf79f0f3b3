import torch

from recipes.masked_lm.model import MaskedLM
from recipes.masked_lm.tests.tiny import BERT, TINY


def test_a_model_that_reads_its_padding_gives_each_text_what_it_gives_alone():
    torch.manual_seed(0)
    model = MaskedLM(None, architecture=TINY | BERT | {"model_type": "convbert", "embedding_size": 16}).eval()
    ids = torch.randint(5, 50, (2, 9))
    mask = torch.arange(9) < torch.tensor([[4], [9]])
    alone = [model.transformer(ids[:1, :4]).logits[0], model.transformer(ids[1:]).logits[0]]
    torch.testing.assert_close(model(mask, input_ids=ids * mask, attention_mask=mask.long()), torch.cat(alone))
