"""`as_chat`: conversations in a model's own template."""

import math

import pandas as pd
import pytest
import torch
import transformers as hf

import torchhooks as th
from tiny import tiny, tokenizer_folder
from toys import same

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
TURNS = [("user", "Hi."), ("assistant", "Hello!\nHow can I help?"), ("user", "Say  café.")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
# It has the start token, which its tokenizer would add too, and trims the messages.
TEMPLATE = (
    "[CLS]{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('No tools.') }}"
    "{% elif m.role != 'system' %} {{ 'w30' if m.role == 'user' else 'w31' }} "
    "{{ m.content | trim }} [SEP]{% endif %}{% endfor %}"
    "{% if add_generation_prompt %} w31{% endif %}"
)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatty")
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_folder().name)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    options = {"max_position_embeddings": 16, "initializer_range": 0.2}
    tiny("llama", "AutoModelForCausalLM", **options).save_pretrained(folder)
    return th.load_model(folder)


def own_ids(model, messages, asks):
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=asks, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def test_a_chat_is_what_the_template_makes_of_it(smol):
    system = [{"role": "system", "content": "Be brief."}]
    for x in (MESSAGES, [MESSAGES], pd.DataFrame(MESSAGES), {"first": pd.DataFrame(MESSAGES)}):
        found = th.model_input(smol, th.as_chat(x, "Be brief."))
        assert found["input_ids"].tolist() == [own_ids(smol, system + MESSAGES, True)]
    assert found.row_names == ["first"]
    ended = th.model_input(smol, th.as_chat("Hi.", reply=TURNS[1][1]))
    assert ended["input_ids"].tolist() == [own_ids(smol, MESSAGES[:2], False)]


def test_tokens_have_their_roles_and_words(smol):
    tokens = th.token_table(th.model_input(smol, th.as_chat(MESSAGES, reply="user")))
    table = tokens.to_pandas()
    by_role = table.groupby("role").token.sum().to_dict()
    assert by_role == {"user": "Hi.Say  café.", "assistant": "Hello!\nHow can I help?user"}
    assert table.word.isna().equals(table.role.isna()) and table.word.max() == 8
    text = " ".join([*(content for _, content in TURNS), "user"])
    assert all(text[t.start : t.end] == t.token for t in tokens if t.role)


def test_a_reply_is_scored_alone(smol):
    chat = th.as_chat("How was your day?", reply=["It was great.", "Blue.", ""])
    totals = th.surprisal(smol, chat, "text")
    assert [(line.text, line.tokens) for line in totals] == [
        ("It was great.", 4),
        ("Blue.", 2),
        ("", 0),
    ]
    assert (round(totals[0].surprisal, 1), totals.scored) == (16.5, "replies")
    words = th.surprisal(smol, chat)
    assert [line.text for line in words] == ["It", "was", "great.", "Blue."]
    same(torch.tensor(sum(line.surprisal for line in words[:3])), totals[0].surprisal, **CLOSE)
    answers = th.target_log_prob(["It was great.", "Blue."])
    scores = th.score_rows(smol, th.as_chat(["How was your day?"] * 2), answers)
    same(-scores / math.log(2), [line.surprisal for line in totals[:2]], **CLOSE)


def test_a_reply_may_pay_for_its_own_end(smol):
    tokenizer = hf.AutoTokenizer.from_pretrained(smol.name_or_path)
    ids = own_ids(smol, MESSAGES[:1], True) + tokenizer.encode("Good day")
    before, between, after = smol(torch.tensor([ids])).logits[0, -3:].detach().softmax(1)
    spaced = [id for piece, id in tokenizer.get_vocab().items() if piece.startswith("\u0120")]
    ends = [*spaced, tokenizer.eos_token_id]
    good = before[ids[-2]] / (1 - before[spaced].sum()) * between[ends].sum()
    day = between[ids[-1]] / between[ends].sum() * after[ends].sum()
    lines = th.surprisal(smol, th.as_chat("Hi.", reply="Good day"), space="after")
    same(
        torch.tensor([line.surprisal for line in lines]), -torch.stack([good, day]).log2(), **CLOSE
    )


@pytest.mark.parametrize("context", [None, 3])
@pytest.mark.parametrize(("reply", "scored"), [(None, [2, 3]), (" w5 w6 ", [6, 7])])
def test_the_template_is_context_with_one_start_token(chatty, reply, scored, context):
    ids = [1, 35, 6, 7, 2, 36, 10, 11]
    lines = th.surprisal(chatty, th.as_chat(" w1 w2\n", reply=reply), "token", context, math.e)
    expected = []
    for token in scored:
        shown = [1, *ids[max(token - (context or token), 1) : token]]
        expected.append(-chatty(torch.tensor([shown])).logits[0, -1].log_softmax(0)[ids[token]])
    same(torch.tensor([line.surprisal for line in lines]), torch.stack(expected).detach(), **CLOSE)
    assert th.model_input(chatty, th.as_chat("w1 w2"))["input_ids"].tolist() == [ids[:6]]


def test_chats_of_unequal_length_give_what_each_does_alone(chatty):
    prompts = ["w1", "w2 w3 w4 w5"]
    answers = th.generate_text(chatty, th.as_chat(prompts), 3)
    assert answers == th.generate_text(chatty, prompts, 3, chat=True, batch_size=1)
    together = th.extract_activations(chatty, th.as_chat(prompts), "model.norm", "word_last")
    states = chatty.model(torch.tensor([[1, 35, 6, 2, 36]])).last_hidden_state
    same(together["model.norm"][0, 0], states[0, 2].detach(), **CLOSE)


def test_an_attribution_holds_the_template_fixed(chatty):
    found = th.attribution(chatty, th.as_chat(["w1 w2", "w3 w4"]), "w5", "occlusion")
    assert (found != 0).tolist() == [[False, False, True, True, False, False]] * 2


def test_replies_are_matched_by_name_and_odd_roles_are_mentioned():
    chats = th.as_chat({"a": "1", "b": "2"}, reply={"b": "two", "a": "one"})
    assert [[turn["content"] for turn in chat] for chat in chats.items] == [
        ["1", "one"],
        ["2", "two"],
    ]
    with pytest.warns(th.TorchhooksWarning, match="role 'User'"):
        th.as_chat([{"role": "User", "content": "Hi."}])


def test_roles_are_stored(chatty, tmp_path):
    found = th.extract_activations(chatty, th.as_chat("w1", reply="w2"), "model.norm")
    table = th.token_table(th.write_activations(found, tmp_path / "store"))
    assert [token.role for token in table] == [None, None, "user", None, None, "assistant", None]


def test_what_a_template_cannot_take_is_refused(chatty, narrow_gpt2):
    refusals = {
        "leaves out the role 'system'": th.as_chat("w1", "w2"),
        "refuses chat 0: No tools": th.as_chat([{"role": "tool", "content": "w1"}]),
        "Chat 1 has 24 tokens": th.as_chat(["w1", "w1 " * 20]),
    }
    for message, chat in refusals.items():
        with pytest.raises(th.InputError, match=message):
            th.run_model(chatty, chat)
    with pytest.raises(th.InputError, match="nothing to answer"):
        th.generate_text(chatty, th.as_chat("w1", reply="w2"))
    with pytest.raises(th.ArgumentError, match="part of its template"):
        th.surprisal(chatty, th.as_chat("w1"), start_token=False)
    for analysis in (th.surprisal, th.run_model):
        with pytest.raises(th.InputError, match=r"distilgpt2\) has no chat template"):
            analysis(narrow_gpt2, th.as_chat("Hi."))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": []}, "no rows"),
        ({"x": ["a", None]}, "Chat 1 must be"),
        ({"x": pd.DataFrame({"role": ["user"], "text": ["a"]})}, "`content`"),
        ({"x": ["a", "b"], "reply": ["c", "d", "e"]}, "2 items for 3 rows"),
        ({"x": MESSAGES[:2], "reply": "c"}, "in the place of `reply`"),
        ({"x": th.as_words(["a"])}, "not words"),
    ],
)
def test_bad_chats_are_refused(arguments, message):
    with pytest.raises(th.InputError, match=message):
        th.as_chat(**arguments)
