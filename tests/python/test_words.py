"""`as_words`: a table's words, with a surprisal and a vector for each."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import torchhooks as th
from tiny import VOCABULARY, WORDS, ids_of, tiny
from torchhooks.analyses.activations import by_word
from toys import same

CLOSE = {"atol": 2e-4, "rtol": 1e-3, "equal_nan": True}
BLOCK = "transformer.h.1"
TEXTS = {"b": ["Zoé's", "unbelievable", "café,", "truly!"], "a": ["The", "old man", "boats."]}
ORDER = [("b", 0), ("a", 0), ("a", 1), ("b", 1), ("b", 2), ("a", 2), ("b", 3)]
TABLE = pd.DataFrame([(TEXTS[text][n], text) for text, n in ORDER], columns=["word", "text"])


def bits(lines):
    return torch.tensor([math.nan if line.surprisal is None else line.surprisal for line in lines])


def states_of(model, ids, layer):
    kept = []
    handle = model.get_submodule(layer).register_forward_hook(lambda *call: kept.append(call[2]))
    with torch.no_grad():
        model(torch.tensor([ids]))
    handle.remove()
    return (kept[0][0] if isinstance(kept[0], tuple) else kept[0])[0]


def by_hand(model, words):
    """GPT-2's states and surprisals for each word, by tokenizing the words one at a time."""
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    pieces = [tokenizer.encode(" " * bool(n) + word) for n, word in enumerate(words)]
    ids, counts = [tokenizer.bos_token_id, *sum(pieces, [])], list(map(len, pieces))  # noqa: RUF017
    log_probs = model(torch.tensor([ids])).logits[0].detach().log_softmax(1)
    surprisals = -log_probs[range(len(ids) - 1), ids[1:]] / math.log(2)
    return states_of(model, ids, BLOCK)[1:].split(counts), surprisals.split(counts)


def test_results_follow_the_table_although_its_texts_are_interleaved(narrow_gpt2):
    words = th.as_words(TABLE.word, TABLE.text)
    expected = {text: by_hand(narrow_gpt2, TEXTS[text]) for text in TEXTS}
    lines = th.surprisal(narrow_gpt2, words)
    assert [(line.name, line.position) for line in lines] == ORDER
    assert [line.text for line in lines] == TABLE.word.tolist()
    same(bits(lines), [expected[text][1][n].sum() for text, n in ORDER], **CLOSE)
    pools = {"word_mean": lambda t: t.mean(0), "word_first": lambda t: t[0]}
    for pool, fn in (pools | {"word_last": lambda t: t[-1]}).items():
        found = th.extract_activations(narrow_gpt2, words, BLOCK, pool)
        same(found[BLOCK], torch.stack([fn(expected[text][0][n]) for text, n in ORDER]), **CLOSE)
        assert th.axes(found) == {BLOCK: ("row", "feature")}
        plain = th.extract_activations(narrow_gpt2, "<|endoftext|> a Zoé's", BLOCK, pool)
        same(
            plain[BLOCK][0, 2],
            fn(states_of(narrow_gpt2, [50256, 257, 31645, 2634, 338], BLOCK)[2:]),
            **CLOSE,
        )


def test_the_token_table_has_each_tokens_row(narrow_gpt2):
    words = th.as_words(TABLE.word, TABLE.text)
    by_text = th.extract_activations(narrow_gpt2, words, BLOCK)
    assert by_text.row_names == ["b", "a"]
    starts = [token for token in th.token_table(by_text) if token.word is None]
    assert [(token.position, token.token) for token in starts] == [(0, "<|endoftext|>")] * 2
    for result in (by_text, th.extract_activations(narrow_gpt2, words, BLOCK, "word_last")):
        table = th.token_table(result).to_pandas().dropna(subset="word").groupby("word")
        assert table.token.sum().str.strip().tolist() == TABLE.word.tolist()
        assert table.text_id.first().tolist() == TABLE.text.tolist()
    assert all(token.row == token.word for token in th.token_table(result))


def test_treebank_tokens_are_the_text_without_their_spaces(gpt2):
    words = th.as_words(["I", "did", "n't", "go", "."], space=[True, True, False, True, False])
    with pytest.warns(th.TorchhooksWarning, match=r"word 1 \('did'\) reaches into the next"):
        lines = th.surprisal(gpt2, words)
    same(bits(lines).sum(), bits(th.surprisal(gpt2, "I didn't go.", "text"))[0], **CLOSE)


def test_a_word_that_is_left_without_a_token_is_missing(narrow_gpt2):
    with pytest.warns(th.TorchhooksWarning) as caught:
        lines = th.surprisal(narrow_gpt2, th.as_words(["I", "can", "not"], space=[1, 1, 0]))
    assert [each.message.kind for each in caught] == ["shared_token", "no_token"]
    assert lines[2].surprisal is None
    same(bits(lines)[:2], bits(th.surprisal(narrow_gpt2, "I cannot")), **CLOSE)


def test_a_language_without_spaces(smol):
    lines = th.surprisal(smol, th.as_words(["他们", "今天", "去", "学校"], space=False))
    same(bits(lines), [44.8, 14.4, 7.3, 12.0], atol=0.06, rtol=0)


def test_a_masked_model_masks_words_as_it_does_in_a_string():
    model, text = th.load_model("distilbert/distilbert-base-uncased"), "It's a well-known fact."
    for x in (text, [text.split()], th.as_words(text.split())):
        same(bits(th.surprisal(model, x)), [1.51, 0.11, 2.79, 10.27], atol=0.006, rtol=0)
    regions = th.surprisal(model, th.as_words(["It's a", "well-known fact."]))
    same(bits(regions), [1.62, 13.06], atol=0.012, rtol=0)


def test_a_table_as_it_was_read_gives_what_a_clean_one_does():
    clean = th.as_words(["In", "1984", "the old", "man\n", "Left"], ["1", "1", "1", "20", "20"])
    column = pd.Series([" In", 1984.0, "the  old\u00a0", "man\n ", "Left\r"], dtype="category")
    read = th.as_words(column, np.array([1.0, 1.0, 1.0, 20.0, 20.0]))
    assert (read.texts(), read.text_names) == (clean.texts(), ["1", "20"])
    assert [text.text for text in read.texts()] == ["In 1984 the old", "man\n Left"]
    listed = th.as_words({"1": ["In", "1984", "the old"], "20": ["man\n", "Left"]})
    assert (listed.texts(), listed.text_names) == (clean.texts(), ["1", "20"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": TABLE}, "one column"),
        ({"x": []}, "no rows"),
        ({"x": [None, " "]}, "Every word"),
        ({"x": ["a", True]}, "Word 1"),
        ({"x": ["a", "b"], "by": [1, None]}, "`by` is missing for word 1"),
        ({"x": ["a", "b"], "by": [1, 2, 3]}, "3 values for 2 words"),
        ({"x": ["a", "b"], "by": []}, "0 values for 2 words"),
        ({"x": [["a"], ["b"]], "by": [1, 2]}, "leave out `by`"),
        ({"x": ["a", "b"], "space": "no"}, "true or false"),
        ({"x": ["a", "b"], "context": 0}, "context"),
    ],
)
def test_bad_words_are_refused(arguments, message):
    with pytest.raises(th.TorchhooksError, match=message):
        th.as_words(**arguments)


def test_missing_words_keep_their_rows(narrow_gpt2, tmp_path):
    gappy = th.as_words([None, "The", "", "cat", pd.NA, math.nan], [1, 1, 1, 1, 2, 1])
    clean, gaps = th.as_words(["The", "cat"]), torch.tensor([0, 2, 4, 5])
    with pytest.warns(th.TorchhooksWarning, match="4 missing or empty words, in row 0, 2, 4, 5"):
        lines = th.surprisal(narrow_gpt2, gappy)
        found = th.extract_activations(narrow_gpt2, gappy, BLOCK, "word_mean")
        path = th.extract_activations(narrow_gpt2, gappy, BLOCK, "word_mean", path=tmp_path / "a")
        totals = th.surprisal(narrow_gpt2, gappy, "text")
    same(bits(lines)[[1, 3]], bits(th.surprisal(narrow_gpt2, clean)), **CLOSE)
    assert bits(lines)[gaps].isnan().all() and [line.tokens for line in totals] == [2, 0]
    expected = th.extract_activations(narrow_gpt2, clean, BLOCK, "word_mean")[BLOCK]
    copy = th.write_activations(found, tmp_path / "b")
    for result in (found, th.read_activations(path), th.read_activations(copy)):
        same(result[BLOCK][[1, 3]], expected, **CLOSE)
        assert result[BLOCK][gaps].isnan().all() and list(result.skipped) == gaps.tolist()
        assert [token.row for token in th.token_table(result)] == [1, 3]


def test_the_inputs_settings_apply_unless_surprisal_has_its_own(narrow_gpt2):
    text = "one two three four five six"
    words = th.as_words(text.split(), context=2, start_token=False)
    for own in ({}, {"context": 3}, {"start_token": True}):
        expected = th.surprisal(narrow_gpt2, text, **{"context": 2, "start_token": False} | own)
        same(bits(th.surprisal(narrow_gpt2, words, **own)), bits(expected), **CLOSE)
    with pytest.raises(th.InputError, match="`context` needs a pass for each token"):
        th.run_model(narrow_gpt2, words)


@pytest.mark.parametrize(("name", "kept"), [("llama", slice(1, None)), ("bert", slice(None))])
def test_only_a_causal_model_loses_its_start_token(name, kept):
    words = th.as_words(["w1", "w2"], start_token=False)
    same(th.model_input(tiny(name), words)["input_ids"], ids_of("w1 w2")[:, kept])


def windowed(name):
    return tiny(name, max_position_embeddings=12, initializer_range=0.2)


CAUSAL, ENCODER = windowed("llama"), windowed("bert")


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=30), st.none() | st.integers(1, 12))
def test_a_causal_models_words_are_read_where_it_predicts_the_next(words, context):
    model, ids = CAUSAL, [VOCABULARY[word] for word in words]
    x = th.as_words(words, context=context)
    found = th.extract_activations(model, x, "layers.1", "word_mean")["layers.1"]
    for token, row in enumerate(found):
        if context and context < 12:
            first = max(token + 1 - context, 0)
        else:  # windows of 11 after the start token move on by 5, and the last ends with the text
            first = max(min(math.ceil((token - 10) / 5) * 5, len(ids) - 11), 0)
        same(row, states_of(model, [1, *ids[first : token + 1]], "layers.1")[-1], **CLOSE)


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=30), st.none() | st.integers(1, 4))
def test_an_encoders_words_are_read_near_the_middle_of_a_window(words, context):
    model, layer, ids = ENCODER, "encoder.layer.1", [VOCABULARY[word] for word in words]
    found = th.extract_activations(model, th.as_words(words, context=context), layer, "word_last")
    firsts = [*range(0, len(ids) - 10, 5), max(len(ids) - 10, 0)]
    for token, row in enumerate(found[layer]):
        first = min(firsts, key=lambda first: abs(first + 4.5 - token))
        first, stop = (
            (max(token - context, 0), token + context + 1) if context else (first, first + 10)
        )
        same(row, states_of(model, [1, *ids[first:stop], 2], layer)[1 + token - first], **CLOSE)


def test_a_region_may_lie_across_windows():
    regions = [" ".join(WORDS[n : n + 4]) for n in range(0, 40, 4)]
    layers = {"layers.0": "word_mean", "layers.1": "word_first"}
    found = th.extract_activations(CAUSAL, th.as_words(regions), list(layers), layers)
    words = th.extract_activations(CAUSAL, th.as_words(WORDS), list(layers), "word_mean")
    same(found["layers.0"], words["layers.0"].view(10, 4, -1).mean(1), **CLOSE)
    same(found["layers.1"], words["layers.1"][::4], **CLOSE)


def test_an_edit_counts_positions_through_the_whole_text():
    def features():
        return th.extract_activations(CAUSAL, th.as_words(WORDS), "layers.1", "word_mean")

    plain = features()["layers.1"]
    with th.hook_steer(CAUSAL, "layers.1", torch.ones(32), positions=[20, -2]):
        changed = (features()["layers.1"] - plain).abs().amax(1) > 0.5
    assert changed.nonzero()[:, 0].tolist() == [19, 39]
    with th.hook_patch(CAUSAL, "layers.0", torch.zeros(1, 12, 32)):
        with pytest.raises(th.ArgumentError, match="several passes"):
            features()
        th.run_model(CAUSAL, " ".join(WORDS[:10]))


def test_a_patch_from_words_lines_up_with_their_surprisal(narrow_gpt2):
    x, other = (th.as_words(text.split()) for text in ("a red cat sat", "a big dog sat"))
    with th.hook_patch(narrow_gpt2, BLOCK, th.extract_activations(narrow_gpt2, other, BLOCK)):
        patched = th.surprisal(narrow_gpt2, x)
        features = th.extract_activations(narrow_gpt2, x, "transformer.h.2", "word_last")
    same(bits(patched)[3], bits(th.surprisal(narrow_gpt2, other))[3], **CLOSE)
    expected = th.extract_activations(narrow_gpt2, other, "transformer.h.2", "word_last")
    same(features["transformer.h.2"], expected["transformer.h.2"], **CLOSE)


def twelve_texts():
    """Their names sort as s1, s10, s11, and their words are interleaved."""
    words = np.random.default_rng(0).choice(WORDS[:6], 240)
    return th.as_words(words, [f"s{n % 12 + 1}" for n in range(240)]), np.isin(words, WORDS[:3])


def test_a_store_of_words_is_resumed_and_runs_each_window_once(tmp_path, monkeypatch):
    words, _ = twelve_texts()
    expected = th.extract_activations(CAUSAL, words, "layers.1", "word_mean")
    options = {"layers": "layers.1", "pool": "word_mean", "path": tmp_path / "words"}
    with th.Recorder(CAUSAL, "layers.0", pool="token_mean") as recorder:
        th.extract_activations(CAUSAL, words, shard=(1, 2), **options)
    assert th.n_samples(recorder)["layers.0"] <= 12 * 3
    monkeypatch.setattr(by_word, "_WORDS_AHEAD", 70)
    stored = th.read_activations(th.extract_activations(CAUSAL, words, **options))
    same(stored["layers.1"], expected["layers.1"], **CLOSE)
    assert th.token_table(stored) == th.token_table(expected)
    with pytest.raises(th.StoreError, match="another input"):
        th.extract_activations(CAUSAL, th.as_words(words.items, words.text_of), **options)
    with pytest.raises(th.StoreError, match="another input"):
        th.extract_activations(
            CAUSAL,
            th.as_words(words.items, [words.text_names[n] for n in words.text_of], context=3),
            **options,
        )


@pytest.mark.parametrize("is_stored", [False, True])
def test_analyses_take_words_and_a_texts_words_stay_in_one_fold(is_stored, tmp_path):
    words, outcome = twelve_texts()
    path = tmp_path / "words" if is_stored else None
    features = th.extract_activations(CAUSAL, words, "embed_tokens", "word_mean", path=path)
    probes = th.probe_layers(features, outcome)
    assert (probes[0].score, probes.by) == (1, "word")
    assert len(set(zip(words.text_of, probes.fold, strict=True))) == 12
    vectors = CAUSAL.embed_tokens.weight[[VOCABULARY[word] for word in words.items]].detach()
    same(th.compare_layers(features, vectors), [[1.0]], **CLOSE)
    top = th.top_rows(features, "embed_tokens", 3, 1)[0]
    assert top.token == words.items[top.row] == words.items[vectors[:, 3].argmax()]


def test_what_would_mix_up_words_and_texts_is_refused(narrow_gpt2):
    words = th.as_words(TABLE.word, TABLE.text)
    pools = {BLOCK: "word_mean", "transformer.h.2": "last_token"}
    with pytest.raises(th.ArgumentError, match="cannot have both"):
        th.extract_activations(narrow_gpt2, words, list(pools), pools)
    recorder = th.Recorder(narrow_gpt2, BLOCK, pool="word_mean")
    with recorder, pytest.raises(th.CaptureError, match="only in extract"):
        th.run_model(narrow_gpt2, words)
    with pytest.raises(th.InputError, match="a value for each word"):
        th.probe_layers(th.extract_activations(narrow_gpt2, words, BLOCK), [0, 1] * 3 + [0])
    bart = tiny("bart")
    with pytest.raises(th.CaptureError, match="with their tokens as"):
        th.extract_activations(bart, th.as_words(WORDS), "decoder.layers.0", "word_mean")


def test_words_are_texts_to_any_other_analysis(narrow_gpt2):
    words = th.as_words(TABLE.word, TABLE.text)
    texts = ["<|endoftext|>" + " ".join(TEXTS[text]) for text in "ba"]
    for analysis in (th.score_rows, th.attribution):
        same(*(analysis(narrow_gpt2, x, " the") for x in (words, texts)), **CLOSE)
    assert th.generate_text(narrow_gpt2, words, 2) == th.generate_text(narrow_gpt2, texts, 2)
    with pytest.warns(th.TorchhooksWarning, match="1 of 1 texts had more than the model's 12"):
        same(th.model_input(ENCODER, th.as_words(WORDS))["input_ids"], ids_of(" ".join(WORDS[:10])))


def test_unknown_words_and_indented_lines_are_mentioned(narrow_gpt2):
    model, words = tiny("llama", "AutoModelForCausalLM"), th.as_words(["w1", "cat"])
    for call in (th.surprisal, partial(th.extract_activations, layers="model", pool="word_mean")):
        with pytest.warns(th.TorchhooksWarning, match="cannot spell 'cat'"):
            call(model, words)
    with pytest.warns(th.TorchhooksWarning, match=r"Word 1 \('Violets'\) begins a line"):
        th.surprisal(narrow_gpt2, th.as_words(["red\n", "Violets"]))
    lines = th.surprisal(narrow_gpt2, th.as_words(["red\n", "Violets"], space=False))
    same(bits(lines).sum(), bits(th.surprisal(narrow_gpt2, "red\nViolets", "text"))[0], **CLOSE)


def test_a_top_word_shows_each_character_once(narrow_gpt2):
    words = th.as_words(["北京", "人人", "aaa"])
    features = th.extract_activations(narrow_gpt2, words, BLOCK, "word_mean")
    assert {line.token for line in th.top_rows(features, BLOCK, 0)} == set(words.items)


def test_a_tables_words_may_be_a_decoders():
    model = tiny("bart", "AutoModelForSeq2SeqLM", init_std=0.2)
    x = [th.as_texts({"a": "w1 w2", "b": "w3"}), th.as_words(["w4", "w5", "w6"], ["b", "a", "b"])]
    plain = th.surprisal(model, th.as_texts(["w3", "w1 w2"], decoder=["w4 w6", "w5"]))
    same(bits(th.surprisal(model, x)), bits(plain)[[0, 2, 1]], **CLOSE)
    with pytest.raises(th.InputError, match="7 tokens, but at most 5"):
        th.surprisal(model, [th.as_texts("w1", max_length=5), th.as_words(WORDS[:5])])
