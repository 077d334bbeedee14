import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from tiny import WORDS, ids_of, tiny, tiny_config, tokenizer_folder
from toys import same

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
ASKED = ["Where is Oslo?", "Who wrote the long novel about a white whale?", "Café?"]
ANSWERS = ["It is the capital of Norway, on a fjord.", "Melville.", "A place for coffee."]


@pytest.fixture(scope="module")
def ranker():
    return th.load_model("cross-encoder/ms-marco-MiniLM-L6-v2")


def scores_alone(model, firsts, seconds, **options):
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    pairs = (
        tokenizer(*p, return_tensors="pt", **options) for p in zip(firsts, seconds, strict=True)
    )
    return torch.cat([model(**pair).logits for pair in pairs])


def test_pairs_equal_the_tokenizers_own(ranker):
    expected = scores_alone(ranker, ASKED, ANSWERS)
    table = pd.DataFrame({"asked": ASKED, "answer": ANSWERS}, index=list("abc"))
    for x in (th.as_texts(ASKED, ANSWERS), th.as_texts(table)):
        found = th.extract_activations(ranker, x, "classifier")
        same(found["classifier"], expected, **CLOSE)
    assert found.row_names == list("abc")
    one_for_all = th.run_model(ranker, th.as_texts(ASKED[0], ANSWERS)).logits
    same(one_for_all, scores_alone(ranker, ASKED[:1] * 3, ANSWERS), **CLOSE)
    with pytest.warns(th.TorchhooksWarning, match="2 of 3 sentences had more than 12 tokens"):
        cut = th.run_model(ranker, th.as_texts(ASKED, ANSWERS, max_length=12))
    same(cut.logits, scores_alone(ranker, ASKED, ANSWERS, truncation=True, max_length=12), **CLOSE)
    assert max(token.position for token in th.token_table(cut)) == 11


def test_a_pairs_tokens_count_on_from_the_first_text(ranker):
    table = th.token_table(th.run_model(ranker, th.as_texts("Big cat", "a dog")))
    assert [token.word for token in table] == [None, 0, 1, None, 2, 3, None]
    spelled = ["Big cat a dog"[t.start : t.end] for t in table if t.word is not None]
    assert spelled == ["Big", "cat", "a", "dog"]


texts = st.lists(st.sampled_from(WORDS), max_size=6).map(" ".join)


@pytest.fixture(scope="module", params=["t5", "bart", "mbart"])
def translator(request):
    return tiny(request.param, "AutoModelForSeq2SeqLM")


@given(rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_the_decoder_gets_its_text_as_labels_would_give_it(translator, rows):
    sources, targets = zip(*rows, strict=True)
    found = th.extract_activations(translator, th.as_texts(sources, decoder=targets), "lm_head")
    for row, source, target in zip(found["lm_head"], sources, targets, strict=True):
        expected = translator(ids_of(source), labels=ids_of(target)).logits[0]
        same(row[: len(expected)], expected, **CLOSE)
        assert row[len(expected) :].isnan().all()


@pytest.mark.parametrize(
    ("name", "limit"), [("roberta", 19), ("ibert", 19), ("bert", 20), ("gpt2", 20), ("bart", 20)]
)
def test_the_limit_is_the_models_true_one(name, limit):
    model = tiny(name, max_position_embeddings=20)
    with pytest.warns(th.TorchhooksWarning, match=f"model's {limit} tokens"):
        assert th.run_model(model, "w1 " * 30)[0].shape[1] == limit
    with pytest.raises((IndexError, RuntimeError)):
        model(ids_of("w1 " * (limit - 1)))


def test_a_stated_shorter_limit_needs_as_texts(minilm):
    def length(x):
        return th.model_input(minilm, x)["input_ids"].shape[1]

    long = "a " * 300
    assert length(th.as_texts(long, max_length=512)) == 302
    with pytest.warns(th.TorchhooksWarning, match="has 302 tokens, but the model was made for 256"):
        assert length(long) == 302
    with pytest.warns(th.TorchhooksWarning, match="256 tokens"):
        assert length(th.as_texts(long)) == 256


def test_a_start_token_may_be_in_the_decoders_configuration():
    towers = tiny_config("vit"), tiny_config("trocr")
    model = hf.VisionEncoderDecoderModel(
        hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*towers)
    )
    assert th.model_input(model, torch.zeros(1, 3, 32, 32))["decoder_input_ids"].tolist() == [[2]]
    x = [th.as_images(torch.zeros(32, 32, 3), 32, mean=0, sd=1), th.as_texts("w1")]
    model.config.name_or_path = tokenizer_folder().name
    assert th.model_input(model, x)["decoder_input_ids"].tolist() == [[2, 1, 6]]


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = tiny("bert")

    def forward(self, input_ids, attention_mask):
        return self.body(input_ids, attention_mask).pooler_output


def test_a_home_made_model_uses_the_tokenizer_of_the_one_inside():
    model = Wrapper().eval()
    same(th.run_model(model, th.as_texts(["w1", "w2 w3"]))[:1], model(ids_of("w1"), None))


def test_what_model_input_returns_can_be_run(minilm):
    given = th.model_input(minilm, ASKED)
    assert list(given) == ["input_ids", "attention_mask"] and "at most 512 tokens" in repr(given)
    same(th.run_model(minilm, given)[0], th.run_model(minilm, ASKED)[0])


def test_bad_texts_are_named(minilm, resnet):
    for model, make, message in (
        (minilm, lambda: th.as_texts(ASKED, ANSWERS[:2]), "`pair` has 2 texts for 3 rows"),
        (minilm, lambda: th.as_texts(["a", None]), "Item 1 of `x`"),
        (minilm, lambda: th.as_texts(ASKED, decoder=ANSWERS), "no decoder"),
        (minilm, lambda: th.as_texts(ASKED, max_length=513), "at most 512"),
        (minilm, lambda: th.as_texts(ASKED, max_length=2), "2 special tokens"),
        (minilm, lambda: [th.as_texts("a"), th.as_texts("b")], "both fill"),
        (resnet, lambda: th.as_texts("a"), "no tokenizer"),
    ):
        with pytest.raises(th.TorchhooksError, match=message):
            th.run_model(model, make())
