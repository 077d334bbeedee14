"""Start tokens, and the ways in which a vocabulary can make a token's text ambiguous."""

import json

import pytest
import sentencepiece
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import torchhooks as th
from tiny import WORDS, ids_of, tiny
from toys import same


def test_a_second_start_token_is_mentioned(narrow_gpt2):
    model = tiny("llama", "AutoModelForCausalLM")
    calls = [
        lambda: th.run_model(model, ["w1", "[CLS] w1"]),
        lambda: th.run_model(model, th.as_words([["w1"], ["[CLS]", "w1"]])),
        lambda: th.surprisal(model, ["w1", "[CLS] w1"]),
        lambda: th.surprisal(narrow_gpt2, ["Hi", "<|endoftext|>Hi"]),
    ]
    for call in calls:
        with pytest.warns(th.TorchhooksWarning, match="Row 1 begins with the start token"):
            call()


def test_a_start_token_without_an_embedding_is_named(narrow_gpt2, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(narrow_gpt2.name_or_path)
    tokenizer.add_special_tokens({"bos_token": "<new>"})
    for part in (tokenizer, narrow_gpt2):
        part.save_pretrained(tmp_path)
    model = th.load_model(tmp_path)
    for call in (th.surprisal, th.run_model):
        with pytest.raises(th.InputError, match=r"'<new>' has no embedding.*`start_token`"):
            call(model, th.as_words(["A", "cat"]))
    assert th.surprisal(model, "A cat", start_token=False)[1].surprisal > 0


def test_two_pieces_that_read_alike_are_told_apart(tmp_path):
    pieces = ["<unk>", "\u2581", "\u2581go", "ing", "\u2581ing", "."]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    hf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>").save_pretrained(tmp_path)
    tiny("llama", "AutoModelForCausalLM", vocab_size=6).save_pretrained(tmp_path)
    model = th.load_model(tmp_path)
    logits = model(torch.tensor([[2, 3]])).logits[:, -1].detach()
    with pytest.warns(th.TorchhooksWarning, match="' ing' says plainly.*its index, 3"):
        same(th.score_rows(model, "going", "ing"), logits[:, 4])
    same(th.score_rows(model, "going", " ing"), logits[:, 4])
    same(th.score_rows(model, "going", th.target_log_prob(".")), logits.log_softmax(1)[:, 5])
    with pytest.warns(th.TorchhooksWarning, match="scored as a new word"):
        th.score_rows(model, "going", th.target_log_prob("go."))
    labels = {line.id: line.token for line in th.logit_lens(model, "going", k=6)}
    assert [labels[token] for token in (2, 3, 4)] == ["go", "ing", " ing"]


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    """Its two vocabularies give the same ids to other words."""
    folder = tmp_path_factory.mktemp("marian")
    files = {}
    for side, words in (("source", ["the", "cat", "sat"]), ("target", ["die", "katze", "sass"])):
        options = {"model_type": "word", "vocab_size": 6, "minloglevel": 2}
        prefix = str(folder / side)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([" ".join(words)]), model_prefix=prefix, **options
        )
        pieces = ["<pad>", "<unk>", "</s>", *(f"\u2581{word}" for word in words)]
        files[side] = folder / f"{side}.json"
        files[side].write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
    spms = (str(folder / f"{side}.model") for side in files)
    tokenizer = hf.MarianTokenizer(*spms, *map(str, files.values()), separate_vocabs=True)
    tokenizer.save_pretrained(folder / "model")
    sizes = {"decoder_vocab_size": 64, "init_std": 0.2}
    tiny("marian", "AutoModelForSeq2SeqLM", **sizes).save_pretrained(folder / "model")
    return th.load_model(folder / "model")


def test_each_side_of_a_translation_has_its_own_vocabulary(marian):
    tokens = th.token_table(th.model_input(marian, "the cat sat"))
    assert [(t.token, t.word) for t in tokens] == [
        ("the", 0),
        ("cat", 1),
        ("sat", 2),
        ("</s>", None),
    ]
    labels = torch.tensor([[3, 4]])
    output = marian(torch.tensor([[3, 4, 5, 2]]), labels=labels)
    score = th.score_rows(marian, "the cat sat", "katze")
    same(score, output.logits[:, 0, 4].detach(), atol=1e-5, rtol=1e-4)
    assert score.label == ["katze"]
    lines = th.surprisal(
        marian, th.as_texts("the cat sat", decoder="die katze"), "token", base=torch.e
    )
    assert [line.text for line in lines] == ["die", "katze"]
    assert sum(line.surprisal for line in lines) == pytest.approx(2 * output.loss.item(), 1e-4)
    lens = th.logit_lens(marian, th.as_texts("the cat", decoder="die katze"), "sass", positions=1)
    assert (lens[-1].given, lens[-1].token) == ("die", "sass")


def test_each_position_has_its_own_class():
    names = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"]))
    model = tiny("bert", "AutoModelForTokenClassification", id2label=names)
    text = " ".join(WORDS[:8])
    logits = model(ids_of(text)).logits[0].detach()
    best = logits.argmax(1).tolist()
    positions = [1, next(place for place, each in enumerate(best) if each != best[1])]
    labels = [names[best[place]] for place in positions]
    found = th.attribution(model, text, method="occlusion", positions=positions)
    assert (found.label, found.target) == ([" and ".join(labels)], [[best[n] for n in positions]])
    for target in (found.label, found.target, labels, [labels]):
        same(th.score_rows(model, text, target, positions), logits[positions].amax(1).sum()[None])
    with pytest.raises(th.ArgumentError, match="one for each position"):
        th.score_rows(model, [text] * 2, [[0, 1], [0, 1]], [[1], [1, 2]])
    with pytest.raises(th.ArgumentError, match="2 classes for 3 rows"):
        th.score_rows(model, [text] * 3, labels, positions)
