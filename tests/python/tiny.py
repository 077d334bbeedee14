"""Any text architecture of transformers with random weights, two layers and a width of 32."""

import copy
import inspect
import tempfile
from functools import cache

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

IS_TRANSFORMERS_4 = hf.__version__.startswith("4.")
SPECIAL = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]", "mask": "[MASK]"}
WORDS = [f"w{number}" for number in range(40)]
VOCABULARY = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}

# Each size, under the names that configurations have for it.
_SIZES = {
    32: """hidden_size d_model n_embd dim emb_dim embedding_size embed_dim hidden_dim d_embed
        word_embed_proj_dim pooler_hidden_size true_hidden_size intra_bottleneck_size lru_width
        attention_hidden_size embedding_dim entity_emb_size projection_dim input_embedding_size
        output_embedding_size cross_attention_hidden_size mamba_d_ssm hidden_size_global""",
    48: """intermediate_size d_ff ffn_dim d_inner n_inner encoder_ffn_dim decoder_ffn_dim dff
        ffn_hidden_size feed_forward_size dim_ff intermediate_size_mlp dense_intermediate_size
        shared_intermediate_size""",
    16: """head_dim d_kv d_head dim_head v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size
        shared_expert_intermediate_size attention_head_size expert_ffn_hidden_size kv_channels
        linear_key_head_dim linear_value_head_dim mamba_d_head index_head_dim global_head_dim
        hidden_size_per_layer_input swa_head_dim qk_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_decoder_layers num_encoder_layers num_attention_heads num_heads n_head n_heads
        encoder_attention_heads decoder_attention_heads num_key_value_heads num_experts_per_tok
        num_encoder_attention_heads num_decoder_attention_heads moe_topk moe_k mamba_n_heads
        linear_num_key_heads linear_num_value_heads index_n_heads top_k_experts""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "pad_token_id pad_index num_kv_shared_layers",
    64: "vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input entity_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "sep_token_id": 2, "decoder_start_token_id": 2}

_SMALL |= {"patch_size": 16, "image_size": 32, "mamba_expand": 1, "depth": 2}

# What the common sizes leave inconsistent. Hybrids get a layer of each kind.
_LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
_OWN = {
    **dict.fromkeys(("bailing_hybrid", "kimi_linear", "qwen3_next"), _LINEAR_THEN_FULL),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"), _LINEAR_THEN_FULL),
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "granitemoehybrid"), _LINEAR_THEN_FULL),
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "visual_embed": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": 8},
    "longformer": {"attention_window": 64},
    "mamba2": {"expand": 1},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "lsh"], "hash_seed": 0},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 6,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 64,
    },
    "kolibri1_1": {"index_num_heads": 1},
    "emu3": {"vocabulary_map": {}},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


@cache
def tokenizer_folder():
    """A tokenizer that knows the words w0 to w39, and puts a text between two special tokens."""
    core = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = [(token, VOCABULARY[token]) for token in ("[CLS]", "[SEP]")]
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    named = {f"{role}_token": token for role, token in SPECIAL.items()}
    folder = tempfile.TemporaryDirectory()
    hf.PreTrainedTokenizerFast(tokenizer_object=core, **named).save_pretrained(folder.name)
    return folder


def ids_of(text):
    return torch.tensor([[VOCABULARY[word] for word in ("[CLS]", *text.split(), "[SEP]")]])


def _small(kind):
    """The options that shrink a configuration, and those of its towers."""
    accepted = inspect.signature(kind.__init__).parameters
    options = {field: size for field, size in _SMALL.items() if field in accepted}
    towers = [*kind.sub_configs] or [name for name in ("encoder", "decoder") if name in accepted]
    default = kind() if towers else None
    for field in towers:
        if (tower := getattr(default, field, None)) is not None:
            options[field] = {"model_type": tower.model_type, **_small(type(tower))}
    return options | copy.deepcopy(_OWN.get(kind.model_type, {}))


def tiny_config(name, **options):
    kind = hf.CONFIG_MAPPING[name]
    config = kind(**_small(kind) | options)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = _SMALL["decoder_start_token_id"]
    config.name_or_path = tokenizer_folder().name
    return config


def tiny(name, head="AutoModel", **options):
    """It takes texts of the words w0 to w39."""
    torch.manual_seed(0)
    return getattr(hf, head).from_config(tiny_config(name, **options)).eval()
