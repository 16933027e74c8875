"""Batches that are arranged in other ways. Each freedom has a correct twin and a fault that it must not explain away."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recording import cli, recording
from texts import (
    IGNORED,
    VOCABULARY,
    Cache,
    Model,
    inferred,
    labelled,
    named,
    packed,
    padded,
    some_texts,
    token,
    trained,
)
from torch import nn

import easy_debug as ed

TEXTS = some_texts(7, 4, 9, 5)
_runs = itertools.count()


def off_at(model, text, position):
    """Scale one token's output of the first block's MLP, wherever that token lies."""
    inputs = {}
    model.register_forward_pre_hook(lambda _, args, kwargs: inputs.update(kwargs), with_kwargs=True)

    def change(module, args, output):
        for row, ids in enumerate(inputs["ids"].tolist()):
            for start in range(len(ids)):
                if ids[start : start + len(text)] == text:
                    output[row, start + position] *= 1.05

    model.blocks[0].mlp[2].register_forward_hook(change)
    return model


@st.composite
def arrangements(draw, texts):
    order = draw(st.permutations(texts))
    cuts = sorted(draw(st.sets(st.integers(1, len(texts) - 1))))
    style = draw(st.sampled_from(["left", "right", "packed"]))
    parts = [order[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(texts)])]
    spares = [draw(st.integers(0, 3)) for _ in parts]
    return order, [
        packed(part) if style == "packed" else padded(part, style == "left", spare)
        for part, spare in zip(parts, spares)
    ]


@settings(max_examples=20)
@given(st.data())
def test_random_batches_are_equal_however_they_are_arranged_and_one_changed_token_is_found(data):
    lengths = data.draw(st.lists(st.integers(4, 17), min_size=2, max_size=5))
    texts = some_texts(*lengths, seed=data.draw(st.integers(0, 1000)))
    (_, batches), (order, others) = data.draw(arrangements(texts)), data.draw(arrangements(texts))
    sequence = data.draw(st.integers(0, len(texts) - 1))
    text, run = order[sequence], f"run{next(_runs)}"
    position = data.draw(st.integers(0, len(text) - 1))

    def compared(name, batches, model):
        return ed.compare_runs(trained(run + name, list(map(labelled, batches)), model), baseline)

    baseline = trained(run, list(map(labelled, others)), Model(layers=1))
    compared("same", batches, Model(layers=1)).assert_ok()
    report = compared("value", batches, off_at(Model(layers=1), text, position))
    assert (named(report), token(report)) == (("output", "blocks.0.mlp.2", ""), (sequence, position))
    changed = [*text[:position], text[position] % (VOCABULARY - 1) + 1, *text[position + 1 :]]
    report = compared("id", [packed([changed if each is text else each for each in texts])], Model(layers=1))
    assert (named(report), report.first.cause, token(report)) == (
        ("input", "", "ids"),
        "data",
        (sequence, position),
    )


def test_one_line_says_what_was_inferred_and_the_finding_where_its_token_lies():
    baseline = trained("baseline", [labelled(padded(TEXTS, left=True))], steps=2)
    report = ed.compare_runs(trained("packed", [labelled(packed(TEXTS[::-1]))], steps=2), baseline)
    assert report.ok and "50 tokens paired by their ids: the source is packed; the baseline is padded" in str(
        report
    )
    faulty = trained("faulty", [labelled(packed(TEXTS[::-1]))], off_at(Model(), TEXTS[2], 3))
    first = cli("compare", faulty, baseline, "--json", "--workers", 2).json["first"]
    assert (first["sequence"], first["position"]) == (2, 3) and "row 0, column 8" in first["message"]


def test_a_finding_between_equal_layouts_names_its_token_too():
    for name, texts in (("plain", some_texts(6, 6, 6)), ("ragged", TEXTS)):
        runs = (
            trained(
                name + str(n), [labelled(padded(texts, left=True))], off_at(Model(), texts[1], 2) if n else None
            )
            for n in (1, 0)
        )
        assert token(ed.compare_runs(*runs)) == (1, 2)


def test_documents_that_see_each_other_are_blamed_on_the_mask():
    baseline = trained("baseline", [labelled(padded(TEXTS))])
    report = ed.compare_runs(trained("leaky", [labelled(packed(TEXTS))], Model(leaks=True)), baseline)
    assert named(report) == ("input", "blocks.0", "2") and "how many tokens each token may look at" in str(report)


def test_a_boolean_and_an_additive_mask_are_equal_and_padding_is_no_result():
    batch = [labelled(padded(TEXTS, left=True))]
    baseline = trained("boolean", batch)
    ed.compare_runs(trained("additive", batch, Model(additive=True)), baseline).assert_ok()
    faulty = trained("faulty", batch, off_at(Model(additive=True), TEXTS[1], 0))
    assert named(ed.compare_runs(faulty, baseline))[1] == "blocks.0.mlp.2"


def test_shifted_positions_are_harmless_where_only_distances_count_and_hide_no_later_fault():
    baseline, shifted = trained("baseline", [labelled(padded(TEXTS))]), labelled(padded(TEXTS, left=True))
    del shifted["positions"]
    report = ed.compare_runs(trained("shifted", [shifted]), baseline)
    assert report.verdict == "close" and "only describes the batch" in str(report)
    model = Model()
    model.blocks[1].attention.register_forward_hook(lambda module, args, output: output * 1.01)
    assert named(ed.compare_runs(trained("faulty", [shifted], model), baseline)) == (
        "output",
        "blocks.1.attention",
        "",
    )


@pytest.mark.parametrize("wrong", [0, 5])
def test_one_wrong_position_is_located(wrong):
    batch = labelled(packed(TEXTS))
    batch["positions"][0, 9] = wrong
    report = ed.compare_runs(trained("faulty", [batch]), trained("baseline", [labelled(padded(TEXTS))]))
    assert (named(report), token(report)) == (("input", "", "positions"), (1, 2))


def test_labels_are_held_to_what_each_token_predicts():
    right = padded(TEXTS)
    right["labels"] = right["ids"].masked_fill(right["mask"] == 0, IGNORED)
    baseline = trained("baseline", [right])
    ed.compare_runs(trained("packed", [labelled(packed(TEXTS))]), baseline).assert_ok()
    across = packed(TEXTS)
    report = ed.compare_runs(trained("across", [across | {"labels": across["ids"].clone()}]), baseline)
    assert named(report) == ("input", "", "labels") and "these are the labels" in str(report)
    longer = padded(TEXTS, spare=2)
    assert (
        named(ed.compare_runs(trained("on padding", [longer | {"labels": longer["ids"].clone()}]), baseline))[2]
        == "labels"
    )


def test_padding_that_no_input_tells_of():
    def batch(spare):
        whole = labelled(padded(TEXTS, spare=spare))
        return [{"ids": whole["ids"], "labels": whole["labels"]}]

    baseline = trained("baseline", batch(0))
    ed.compare_runs(trained("longer", batch(3)), baseline).assert_ok()
    assert token(ed.compare_runs(trained("faulty", batch(3), off_at(Model(), TEXTS[3], 4)), baseline)) == (3, 4)


@pytest.mark.parametrize(
    ("texts", "headline"),
    [
        (TEXTS[:3], "only the baseline was given its sequence 3"),
        ([*TEXTS, TEXTS[1]], "the source trains on sequence 1 once more"),
        ([text[:6] for text in TEXTS], "only the baseline has sequence 2 from position 6 on"),
    ],
)
def test_tokens_that_only_one_side_trains_on_are_named(texts, headline):
    report = ed.compare_runs(
        trained("source", [labelled(packed(texts))]), trained("baseline", [labelled(padded(TEXTS))])
    )
    assert report.first.code == "token-mismatch" and report.first.headline.startswith(headline)


def test_an_evaluation_may_repeat_sequences_but_not_drop_them():
    baseline = inferred("baseline", [labelled(padded(TEXTS[:3]))])
    report = ed.compare_runs(
        inferred("filled", [labelled(padded(TEXTS[:2])), labelled(padded([TEXTS[2], TEXTS[0]]))]), baseline
    )
    assert report.verdict == "close" and "evaluates 1 sequence once more" in report.warnings[0]
    assert (
        ed.compare_runs(inferred("dropped", [labelled(padded(TEXTS[:2]))]), baseline).first.code
        == "token-mismatch"
    )


def decoding(texts, prompt=1, cached=True, stays=False):
    def use(model):
        for text in texts:
            cache, ids = Cache(), torch.tensor([text])
            for start, stop in itertools.pairwise([0, *range(prompt, len(text) + 1)]):
                start *= cached
                positions = torch.arange(start, stop)[None] * (not stays)
                model(ids=ids[:, start:stop], positions=positions, cache=cache if cached else None)

    return use


@pytest.mark.parametrize("how", [{}, {"prompt": 3}, {"prompt": 3, "cached": False}], ids=str)
def test_decoding_agrees_with_prefill_across_steps_and_with_a_trainer(how):
    source = inferred("decoded", decoding(TEXTS[:2], **how))
    report = ed.compare_runs(source, inferred("prefilled", [padded(TEXTS[:2], left=True)]))
    assert report.ok and "taken as the calls of one step" in str(report) and "decoded call by call" in str(report)
    report = ed.compare_runs(trained("trained", [labelled(packed(TEXTS[:2]))], steps=2), source)
    assert report.ok and "only one run trains" in str(report) and "step 1, which follow" in str(report)


def test_a_lossy_cache_and_positions_that_stand_still_are_located():
    baseline, model = inferred("prefilled", [padded(TEXTS[:2])]), Model()
    model.blocks[1].attention.kept = 0.99
    assert (
        named(ed.compare_runs(inferred("lossy", decoding(TEXTS[:2]), model), baseline))[1]
        == "blocks.1.attention.out"
    )
    assert named(ed.compare_runs(inferred("still", decoding(TEXTS[:2], stays=True)), baseline)) == (
        "input",
        "",
        "positions",
    )


def test_nothing_after_a_token_that_was_chosen_otherwise_is_blamed_and_all_before_it_is_compared():
    other = [*TEXTS[2][:5], *some_texts(4, seed=1)[0]]
    baseline = inferred("baseline", decoding([TEXTS[2]], prompt=3))
    report = ed.compare_runs(inferred("other", decoding([other], prompt=3)), baseline, detailed=True)
    assert [(each.code, each.cause, each.position) for each in report.findings] == [
        ("token-mismatch", "sampling", 5)
    ]
    from_first = inferred("from first", decoding([other]))
    assert ed.compare_runs(from_first, inferred("its baseline", decoding([TEXTS[2]]))).first.cause == "sampling"
    model = Model()
    model.head.register_forward_hook(lambda module, args, output: output * 1.01)
    assert named(ed.compare_runs(inferred("faulty", decoding([other], prompt=3), model), baseline))[1] == "head"


def test_inference_on_other_data_keeps_its_steps():
    batches = [padded(some_texts(5, 5, seed=seed)) for seed in range(4)]
    report = ed.compare_runs(inferred("source", batches[:3]), inferred("baseline", [*batches[:2], batches[3]]))
    assert (report.first.step, report.first.cause) == (2, "data")


class Classifier(nn.Module):
    """Its activations have time first, and it returns one row for each sequence."""

    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.types, self.scale = nn.Embedding(VOCABULARY, 8), nn.Embedding(2, 8), scale
        self.encoder, self.head = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0), nn.Linear(8, 3)

    def forward(self, types, is_padding, ids):
        x = self.encoder((self.words(ids) + self.types(types)).transpose(0, 1), src_key_padding_mask=is_padding)
        return {"loss": self.head(x[0] * self.scale).square().sum()}


def test_an_encoder_with_types_of_tokens_an_inverse_mask_and_pooled_outputs():
    def batches(*parts):
        for whole in map(padded, parts):
            yield {"types": (whole["positions"] > 2).long(), "is_padding": whole["mask"] == 0, "ids": whole["ids"]}

    baseline, split = trained("baseline", list(batches(TEXTS)), Classifier()), list(batches(TEXTS[2:], TEXTS[:2]))
    ed.compare_runs(trained("split", split, Classifier()), baseline).assert_ok()
    assert named(ed.compare_runs(trained("faulty", split, Classifier(1.01)), baseline)) == ("input", "head", "0")


def test_types_of_tokens_that_are_all_zero_are_no_positions():
    def run(name, texts):
        whole = padded(texts)
        return trained(
            name,
            [{"is_padding": whole["mask"] == 0, "ids": whole["ids"], "types": 0 * whole["ids"]}],
            Classifier(),
        )

    ed.compare_runs(run("shuffled", TEXTS[::-1]), run("baseline", TEXTS)).assert_ok()


def test_dumps_are_compared_by_token_too():
    def run(name, batch, scale=1.0):
        model = Model()
        with recording(name) as folder, ed.watch(model), torch.no_grad():
            ed.easy_dump(model(**batch)["logits"].log_softmax(-1) * scale, "log_probs")
        return folder

    baseline = run("baseline", padded(TEXTS))
    ed.compare_runs(run("packed", packed(TEXTS)), baseline).assert_ok()
    assert ed.compare_runs(run("faulty", packed(TEXTS), 1.01), baseline).first.name == "log_probs"


def test_fingerprints_of_other_arrangements_are_inconclusive_with_the_command_that_settles_it():
    def run(name, batch, model=None):
        return trained(name, [labelled(batch)], model, level="fingerprint")

    baseline = run("baseline", padded(TEXTS))
    for name, batch in (
        ("packed", packed(TEXTS)),
        ("left", padded(TEXTS, left=True)),
        ("shuffled", padded(TEXTS[::-1])),
    ):
        report = ed.compare_runs(run(name, batch), baseline)
        assert (
            report.verdict == "inconclusive" and "easy-debug run --level tensor --steps 0" in report.warnings[0]
        ), name
    assert ed.compare_runs(run("leaky", packed(TEXTS), Model(leaks=True)), baseline).verdict == "different"
    assert ed.compare_runs(run("other", padded(some_texts(7, 4, 9, 5, seed=1))), baseline).first.cause == "data"
    decoded, prefilled = (
        inferred(name, use, level="fingerprint")
        for name, use in (("a", decoding(TEXTS[:1])), ("b", [packed(TEXTS[:1])]))
    )
    report = ed.compare_runs(decoded, prefilled)
    assert report.verdict == "inconclusive" and "`easy-debug run --level tensor`" in report.warnings[0]


class Tail(nn.Module):
    """It returns what a function makes of its embeddings and its mask."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCABULARY, 12), nn.Sequential(nn.Dropout(0.0), nn.Linear(12, 12))
        self.function = function

    def forward(self, ids, mask=None, positions=None):
        return self.function(self.head(self.embed(ids)), torch.ones_like(ids) if mask is None else mask)


def _mean(x, mask):
    return ((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))[:, :3]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (_mean, lambda x, mask: x.mean(1)[:, :3]),
        (lambda x, _: x.unflatten(-1, (3, 4)).softmax(-1), lambda x, _: (2 * x).unflatten(-1, (3, 4)).softmax(-1)),
        (lambda x, _: x > 0, lambda x, _: x < 0),
    ],
    ids=["fewer classes than columns", "like weights of attention", "like a mask"],
)
def test_a_models_own_output_is_never_excused(right, wrong):
    baseline = inferred("baseline", [padded(TEXTS)], Tail(right))
    ed.compare_runs(inferred("left", [padded(TEXTS, left=True)], Tail(right)), baseline).assert_ok()
    for name, batch in (("same", padded(TEXTS)), ("shuffled", padded(TEXTS[::-1]))):
        assert named(ed.compare_runs(inferred(name, [batch], Tail(wrong)), baseline)) == ("output", "", "")


def test_what_is_no_padding_is_compared():
    baseline = inferred("alone", [{"ids": torch.tensor([text])} for text in TEXTS], Tail(_mean))
    assert not ed.compare_runs(inferred("unmasked", [{"ids": padded(TEXTS)["ids"]}], Tail(_mean)), baseline).ok
    ids = torch.tensor(some_texts(6, 6))
    ids[:, 2:4] = 1
    hidden = [{"ids": ids, "mask": ids == 1}]
    runs = [inferred(str(by), hidden, Tail(lambda x, mask, by=by: x + by * mask[..., None])) for by in (1, 2)]
    assert token(ed.compare_runs(*runs))[1] in (2, 3)
    endings = [
        inferred(f"ends in {last}", [{"ids": torch.tensor([text + [last] * more])}])
        for text, last, more in ((TEXTS[0], 20, 4), (TEXTS[0], 30, 3))
    ]
    assert ed.compare_runs(*endings).first.code == "token-mismatch"


def test_repeated_sequences_excuse_only_what_they_can_add_to_a_loss():
    model = Model()
    model.register_forward_hook(lambda module, args, output: output | {"loss": output["loss"] * 100})
    source = inferred("source", [labelled(padded([*TEXTS, TEXTS[0]]))], model)
    assert not ed.compare_runs(source, inferred("baseline", [labelled(padded(TEXTS))])).ok


def test_the_logits_of_each_decoding_call_are_compared():
    def run(name, factor):
        model = Model()

        def keep_last(module, args, kwargs, output):
            return {"logits": output["logits"][:, -1] * (factor if kwargs["positions"][0, -1] == 4 else 1)}

        model.register_forward_hook(keep_last, with_kwargs=True, prepend=True)
        return inferred(name, decoding(TEXTS[:1], prompt=3), model)

    baseline = inferred("prefilled", [packed(TEXTS[:1])])
    ed.compare_runs(run("correct", 1), baseline).assert_ok()
    assert token(ed.compare_runs(run("faulty", 1.01), baseline)) == (0, 4)


def test_a_last_token_may_be_left_off_by_a_shift_and_not_by_truncation():
    def shifted(name, *parts):
        return inferred(name, [{key: value[:, :-1] for key, value in padded(part).items()} for part in parts])

    assert ed.compare_runs(shifted("split", TEXTS[:2], TEXTS[2:]), shifted("whole", TEXTS)).verdict == "close"
    truncated = inferred("truncated", [packed([text[:8] for text in TEXTS])])
    assert token(ed.compare_runs(truncated, inferred("baseline", [padded(TEXTS)]))) == (2, 8)


class Recurrent(nn.Module):
    """It takes its ids with time first, and packs them as torch's recurrent layers want."""

    def __init__(self, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.rnn, self.head, self.scale = (
            nn.Embedding(VOCABULARY, 6),
            nn.GRU(6, 10),
            nn.Linear(10, 3),
            scale,
        )

    def forward(self, ids):
        rows = nn.utils.rnn.pack_padded_sequence(self.embed(ids), (ids != 0).sum(0), enforce_sorted=False)
        return {"loss": self.head(self.rnn(rows)[1][0] * self.scale).square().sum()}


def test_ids_with_time_first_and_a_packed_sequence():
    def run(name, texts, spare=0, scale=1.0):
        return trained(name, [{"ids": padded(texts, spare=spare)["ids"].T}], Recurrent(scale))

    baseline = run("baseline", TEXTS)
    ed.compare_runs(run("shuffled", TEXTS[::-1], 2), baseline).assert_ok()
    assert named(ed.compare_runs(run("faulty", TEXTS[::-1], 2, 1.01), baseline))[1] in ("rnn", "head")


class ByLengths(Model):
    def forward(self, ids, lengths):
        positions = torch.cat([torch.arange(length) for length in lengths.diff()])
        return super().forward(ids[None], positions=positions[None])


def test_flat_ids_with_cumulative_lengths():
    def run(name, texts):
        lengths = torch.tensor([0, *map(len, texts)]).cumsum(0)
        return inferred(name, [{"ids": packed(texts)["ids"][0], "lengths": lengths}], ByLengths())

    baseline = run("baseline", TEXTS)
    ed.compare_runs(run("shuffled", TEXTS[::-1]), baseline).assert_ok()
    assert named(ed.compare_runs(run("joined", [TEXTS[1] + TEXTS[0], *TEXTS[2:]]), baseline))[0] == "input"
