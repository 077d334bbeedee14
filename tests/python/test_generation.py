import pytest
import torch
import transformers as hf

import torchhooks as th
from tiny import ids_of, tiny, tiny_config
from toys import same

PROMPTS = ["The cat", "Once upon a time there was a", "I"]
LAYER, CLOSE = "transformer.h.2", {"atol": 2e-3, "rtol": 1e-3}


@pytest.fixture(scope="module")
def tokenizer(gpt2):
    return hf.AutoTokenizer.from_pretrained(gpt2.name_or_path)


def greedy(model, ids, steps):
    """Without a cache, so that a plain hook sees the whole text each time."""
    for _ in range(steps):
        ids = torch.cat([ids, model(ids, logits_to_keep=1).logits.argmax(2)], 1)
    return ids


def test_a_batch_equals_one_prompt_at_a_time_and_is_recorded_in_order(gpt2, tokenizer):
    layers = [LAYER, f"{LAYER}:pattern", f"{LAYER}:key", "lm_head"]
    with (
        th.Recorder(gpt2, layers) as recorder,
        th.Recorder(gpt2, LAYER, pool="token_mean") as means,
    ):
        found = th.generate_text(gpt2, PROMPTS, 4, batch_size=2, row_names=list("abc"))
    assert recorder.data.row_names == list("abc")
    for row, prompt in enumerate(PROMPTS):
        ids = greedy(gpt2, tokenizer(prompt, return_tensors="pt").input_ids, 4)
        assert prompt + found[row] == tokenizer.decode(ids[0])
        for name, expected in th.extract_activations(gpt2, ids[:, :-1], layers).items():
            own = recorder.data[name][row]
            same(own[~own.isnan()], expected.flatten(), **CLOSE)
        same(means.data[LAYER][row], recorder.data[LAYER][row].nanmean(0), **CLOSE)


@pytest.mark.parametrize(("positions", "at"), [(None, slice(None)), (-1, None), (3, 3)])
def test_steering_counts_positions_through_the_whole_text(narrow_gpt2, tokenizer, positions, at):
    vector = torch.randn(48) * 4
    with th.hook_steer(narrow_gpt2, LAYER, vector / 2, 2, positions):
        found = th.generate_text(narrow_gpt2, PROMPTS, 5)
    for prompt, text in zip(PROMPTS, found, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        first = ids.shape[1] - 1 if at is None else at
        place = first if isinstance(first, slice) else slice(first, first + 1)

        def steer(module, inputs, output, place=place):
            (output[0] if isinstance(output, tuple) else output)[:, place] += vector

        with narrow_gpt2.get_submodule(LAYER).register_forward_hook(steer), torch.no_grad():
            assert prompt + text == tokenizer.decode(greedy(narrow_gpt2, ids, 5)[0])


def test_a_patch_acts_on_the_prompt_alone(narrow_gpt2):
    others = ["My dog", "In the year of the great fire", "We"]
    with th.hook_patch(
        narrow_gpt2,
        "transformer.wte",
        th.extract_activations(narrow_gpt2, others, "transformer.wte"),
    ):
        found = th.generate_text(narrow_gpt2, PROMPTS, 5)
    assert (
        found
        == th.generate_text(narrow_gpt2, others, 5)
        != th.generate_text(narrow_gpt2, PROMPTS, 5)
    )


def test_a_row_ends_at_its_end_token(gpt2):
    stop = th.logit_lens(gpt2, PROMPTS[0] + th.generate_text(gpt2, PROMPTS[0], 1)[0])[-1].id
    with th.Recorder(gpt2, LAYER) as recorder:
        found = th.generate_text(gpt2, PROMPTS[:2], 4, eos_token_id=stop)
    assert found[0] == th.generate_text(gpt2, PROMPTS[0], 1)[0]
    assert (~recorder.data[LAYER][0, :, 0].isnan()).sum() == 3


def test_sampling_moves_on_and_can_be_seeded(narrow_gpt2):
    def draws():
        th.set_seed(1)
        return [th.generate_text(narrow_gpt2, "The", 8, temperature=1) for _ in range(2)]

    first = draws()
    assert first[0] != first[1] and draws() == first


def test_a_model_that_padding_would_shift_runs_each_prompt_alone():
    model, texts = tiny("bart", "AutoModelForCausalLM", init_std=0.5), ["w1", "w2 w3 w4 w5"]
    with th.Recorder(model, "model.decoder.layers.1") as recorder:
        th.generate_text(model, texts, 1)
    expected = model(ids_of("w1"), output_hidden_states=True).hidden_states[-1]
    same(recorder.data["model.decoder.layers.1"][:1, :3], expected, **CLOSE)


def test_an_encoder_decoder():
    model = th.load_model("google-t5/t5-small")
    texts = [f"translate English to German: {own}" for own in ("Thank you.", "The house is small.")]
    with th.Recorder(model, ["encoder.block.0", "decoder.block.0"]) as recorder:
        found = th.generate_text(model, texts)
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    alone = [model.generate(**tokenizer(text, return_tensors="pt"))[0] for text in texts]
    assert found == tokenizer.batch_decode(alone, skip_special_tokens=True)
    expected = th.extract_activations(model, th.as_texts(texts, decoder=found), recorder.layers)
    torch.testing.assert_close(
        dict(recorder.data), dict(expected), equal_nan=True, atol=0.05, rtol=1e-3
    )


def test_the_chat_template():
    model = th.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    asked = ["What is the capital of France?", "Hi"]
    found = th.generate_text(model, asked, 8, chat=True)
    assert "Paris" in found[0] and found[1] == th.generate_text(model, asked[1], 8, chat=True)[0]


def test_what_cannot_be_generated_is_refused(gpt2, minilm):
    for model, options, message in (
        (minilm, {}, "cannot generate"),
        (gpt2, {"chat": True}, "chat template"),
        (gpt2, {"max_tokens": 1025}, "no room"),
        (gpt2, {"top_kk": 1}, "top_kk"),
    ):
        with pytest.raises(th.TorchhooksError, match=message):
            th.generate_text(model, "The", **options)
    with th.hook_steer(gpt2, LAYER, [1.0, 2.0]), pytest.raises(th.ShapeError, match="768 units"):
        th.generate_text(gpt2, "The")


def test_each_rows_beams_get_its_own_edit_and_cannot_be_recorded(narrow_gpt2):
    vectors, prompts = torch.randn(2, 48) * 4, PROMPTS[:2]

    def steered(texts, vector, positions, **options):
        with th.hook_steer(narrow_gpt2, LAYER, vector, positions=positions):
            return th.generate_text(narrow_gpt2, texts, 4, num_beams=2, **options)

    alone = [steered(prompts[row], vectors[row], [row + 1, 3])[0] for row in range(2)]
    for size in (1, 2):
        assert steered(prompts, vectors, [[1, 3], [2, 3]], batch_size=size) == alone
    with th.Recorder(narrow_gpt2, LAYER), pytest.raises(th.ArgumentError, match="Beam search"):
        th.generate_text(narrow_gpt2, prompts, 2, num_beams=2)


def test_whispers_own_prompt_is_recorded_whole(brief_whisper):
    model, layer = brief_whisper, "model.decoder.embed_tokens"
    sound = th.as_sounds([torch.sin(torch.arange(16_000) / 6) / 2], rate=16_000)
    with th.Recorder(model, layer) as recorder:
        (text,) = th.generate_text(model, sound, 3)
    tokens = th.token_table(recorder)
    assert (tokens[0].token, tokens[3].token) == ("<|startoftranscript|>", "<|notimestamps|>")
    assert text.startswith(tokens[4].token)
    same(recorder.data[layer][0], model.get_submodule(layer).weight[[t.id for t in tokens]])


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"guidance_scale": 1.5}])
def test_passes_that_do_not_add_up_are_refused_to_those_who_count_them(gpt2, options):
    prompts = ["one two three one two three one two", "I"]
    plain = th.generate_text(gpt2, prompts, 4, **options)
    assert plain == [th.generate_text(gpt2, prompt, 4, **options)[0] for prompt in prompts]
    for make in (
        lambda: th.Recorder(gpt2, LAYER),
        lambda: th.hook_steer(gpt2, LAYER, torch.ones(768), positions=3),
    ):
        with pytest.raises(th.ArgumentError, match="do not add up"), make():
            th.generate_text(gpt2, prompts, 4, **options)
    with th.hook_steer(gpt2, LAYER, torch.zeros(768)):
        assert th.generate_text(gpt2, prompts, 4, **options) == plain


@pytest.mark.parametrize("name", ["gpt2", "mamba", "openai-gpt"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_any_kind_of_cache_is_followed(name, use_cache):
    model = tiny(name, "AutoModelForCausalLM")
    with th.Recorder(model, "lm_head") as recorder:
        th.generate_text(model, "w1 w2", 3, use_cache=use_cache, min_new_tokens=3)
    ids = torch.tensor([[token.id for token in th.token_table(recorder)]])
    assert ids.shape == (1, 6)
    same(recorder.data["lm_head"], model(ids).logits, **CLOSE)


def test_only_the_user_asks_for_beams(gpt2, monkeypatch):
    greedy, beams = (th.generate_text(gpt2, "The cat", 6, num_beams=n) for n in (1, 4))
    monkeypatch.setattr(gpt2.generation_config, "num_beams", 4)
    assert th.generate_text(gpt2, "The cat", 6) == greedy != beams


@pytest.mark.parametrize("options", [{"min_length": 12}, {"repetition_penalty": 5.0}])
def test_options_do_not_count_the_padding(gpt2, options):
    prompts = [
        "Follow me on Twitter @john.",
        "It was a dark and stormy night, and the rain fell in",
    ]
    alone = th.generate_text(gpt2, prompts[0], 6, **options)[0]
    assert th.generate_text(gpt2, prompts, 6, **options)[0] == alone
    assert alone or "min_length" not in options


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_gpu_that_has_not_started_keeps_its_seed(temperature, monkeypatch):
    model, seeds = tiny("gpt2", "AutoModelForCausalLM"), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    th.set_seed(2)
    th.generate_text(model, "w1", 2, temperature)
    assert seeds == [2]


def test_options_in_the_forms_that_users_give(gpt2):
    first = th.logit_lens(gpt2, "The cat")[-1]
    assert th.generate_text(gpt2, "The cat", 1) == [first.token]
    for options in ({"suppress_tokens": float(first.id)}, {"bad_words_ids": [[float(first.id)]]}):
        assert th.generate_text(gpt2, "The cat", 1, **options) != [first.token]
    whole = th.generate_text(gpt2, PROMPTS[:2], 25)
    cut = ["".join(text.partition(".")[:2]) for text in whole]
    assert th.generate_text(gpt2, PROMPTS[:2], 25, stop_strings=".") == cut != whole
    with pytest.raises(th.InputError, match="max_new_tokens"):
        th.generate_text(gpt2, "The", max_new_tokens=2000)


def test_a_caption_from_a_model_that_is_no_encoder_decoder():
    config = tiny_config("blip")
    model, pixels = hf.BlipForConditionalGeneration(config).eval(), torch.randn(2, 3, 32, 32)
    layer = "text_decoder.bert.embeddings.word_embeddings"
    with th.Recorder(model, layer) as recorder:
        found = th.generate_text(model, {"pixel_values": pixels}, 3)
    tokenizer = hf.AutoTokenizer.from_pretrained(config.name_or_path)
    ids = model.generate(pixels, max_new_tokens=3)
    assert found == tokenizer.batch_decode(ids, skip_special_tokens=True)
    same(recorder.data[layer], model.get_submodule(layer)(ids[:, :-1]))


def test_a_recorder_has_the_tokens_of_the_prompt_and_the_new_ones(gpt2):
    with th.Recorder(gpt2, LAYER) as recorder:
        found = th.generate_text(gpt2, PROMPTS, 3)
    shorter = th.generate_text(gpt2, PROMPTS, 2)
    assert found != shorter and not recorder.data.own_tokens
    texts = [prompt + new for prompt, new in zip(PROMPTS, shorter, strict=True)]
    assert th.token_table(recorder) == th.token_table(th.extract_activations(gpt2, texts, LAYER))


@pytest.mark.parametrize("use_cache", [True, False])
def test_every_step_after_a_prompt_of_one_token_is_recorded(narrow_gpt2, use_cache):
    with th.Recorder(narrow_gpt2, "lm_head") as recorder:
        th.generate_text(narrow_gpt2, "Hello", 4, min_new_tokens=4, use_cache=use_cache)
    assert recorder.data["lm_head"].shape[:2] == (1, 4)
    assert th.axes(recorder)["lm_head"] == ("row", "token", "feature")
