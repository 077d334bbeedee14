import pytest
import torch
import transformers as hf

import torchhooks as th
from tiny import ids_of, tiny
from toys import same

PROMPTS = ["The cat", "Once upon a time there was a", "I"]
LAYER, CLOSE = "transformer.h.2", {"atol": 2e-3, "rtol": 1e-3}


@pytest.fixture(scope="module")
def tokenizer(gpt2):
    return hf.AutoTokenizer.from_pretrained(gpt2.name_or_path)


def greedy(model, ids, steps):
    """Without a cache, so that a plain hook sees the whole text each time."""
    for _ in range(steps):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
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
def test_steering_counts_positions_through_the_whole_text(gpt2, tokenizer, positions, at):
    vector = torch.randn(768) * 4
    with th.hook_steer(gpt2, LAYER, vector / 2, 2, positions):
        found = th.generate_text(gpt2, PROMPTS, 5)
    for prompt, text in zip(PROMPTS, found, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        first = ids.shape[1] - 1 if at is None else at
        place = first if isinstance(first, slice) else slice(first, first + 1)

        def steer(module, inputs, output, place=place):
            (output[0] if isinstance(output, tuple) else output)[:, place] += vector

        with gpt2.get_submodule(LAYER).register_forward_hook(steer), torch.no_grad():
            assert prompt + text == tokenizer.decode(greedy(gpt2, ids, 5)[0])


def test_a_patch_acts_on_the_prompt_alone(gpt2):
    others = ["My dog", "In the year of the great fire", "We"]
    with th.hook_patch(
        gpt2, "transformer.wte", th.extract_activations(gpt2, others, "transformer.wte")
    ):
        found = th.generate_text(gpt2, PROMPTS, 5)
    assert found == th.generate_text(gpt2, others, 5) != th.generate_text(gpt2, PROMPTS, 5)


def test_a_row_ends_at_its_end_token(gpt2):
    stop = th.logit_lens(gpt2, PROMPTS[0] + th.generate_text(gpt2, PROMPTS[0], 1)[0])[-1].id
    with th.Recorder(gpt2, LAYER) as recorder:
        found = th.generate_text(gpt2, PROMPTS[:2], 4, eos_token_id=stop)
    assert found[0] == th.generate_text(gpt2, PROMPTS[0], 1)[0]
    assert (~recorder.data[LAYER][0, :, 0].isnan()).sum() == 3


def test_sampling_moves_on_and_can_be_seeded(gpt2):
    def draws():
        th.set_seed(1)
        return [th.generate_text(gpt2, "The", 8, temperature=1) for _ in range(2)]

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


def test_each_rows_beams_get_its_own_edit_and_cannot_be_recorded(gpt2):
    vectors, prompts = torch.randn(2, 768) * 4, PROMPTS[:2]

    def steered(texts, vector, positions, **options):
        with th.hook_steer(gpt2, LAYER, vector, positions=positions):
            return th.generate_text(gpt2, texts, 4, num_beams=2, **options)

    alone = [steered(prompts[row], vectors[row], [row + 1, 3])[0] for row in range(2)]
    for size in (1, 2):
        assert steered(prompts, vectors, [[1, 3], [2, 3]], batch_size=size) == alone
    with th.Recorder(gpt2, LAYER), pytest.raises(th.ArgumentError, match="Beam search"):
        th.generate_text(gpt2, prompts, 2, num_beams=2)
