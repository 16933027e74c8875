import pytest
from recording import mlp
from torch import nn
from training import Loop, assert_passes, said


class Modes(Loop):
    def build(self):
        return mlp().insert(1, self.layer)

    def before(self, step):
        self.model.train(step < self.eval_from)


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), nn.BatchNorm1d(16)])
def test_a_layer_that_leaves_train_mode_is_named(layer):
    assert said(Modes(layer=layer, eval_from=2).check()) == [("suspicion", "trained-in-eval-mode", "1", 2)]
    for eval_from in (0, 99):
        assert_passes(Modes(layer=layer, eval_from=eval_from).check(), "trained-in-eval-mode")


def test_a_model_that_computes_the_same_in_both_modes_is_quiet():
    assert said(Modes(layer=nn.LayerNorm(16), eval_from=2).check()) == []


def test_attention_may_keep_its_dropout_as_a_module():
    class Attention(nn.MultiheadAttention):
        def forward(self, x):
            return self.dropout(self.out_proj(x))

    layer = Attention(16, 2).requires_grad_(False)
    layer.dropout = nn.Dropout(0.1)
    assert said(Modes(layer=layer, eval_from=2).check()) == [("suspicion", "trained-in-eval-mode", "1.dropout", 2)]
