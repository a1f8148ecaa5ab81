"""Record how many parameters transformers builds from seeded random configs."""

import copy
import json
import random
import sys

import torch
import transformers

KINDS = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "deepseek_v2",
    "deepseek_v3",
    "gpt_oss",
    "llama4_text",
    "olmo3",
    "phi3",
    "gpt2",
    "gemma4_text",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "deepseek_v32",
    "glm_moe_dsa",
]
# Multimodal types, and that of the language model in each.
WRAPPERS = {
    "gemma4": "gemma4_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "kimi_k25": "kimi_k2",
}
CONFIGS_PER_KIND = 10
SAVED_AGAIN = 2
CHANCE_OF_A_KEY = 0.6  # the others are left out, so that their defaults are recorded too
HEADS = 32

COMMON = {
    "vocab_size": [40000, 64000],
    "intermediate_size": [768, 1000],
    "num_key_value_heads": [2, 4],
    "head_dim": [32, 48],
    "tie_word_embeddings": [True, False],
    "attention_bias": [True, False],
    "mlp_bias": [True, False],
}
LATENT = {
    "q_lora_rank": [None, 96],
    "kv_lora_rank": [64],
    "v_head_dim": [48],
    "n_routed_experts": [16],
    "n_shared_experts": [1, 2],
    "moe_intermediate_size": [96],
    "first_k_dense_replace": [0, 1, 2],
}
INDEXED = LATENT | {"q_lora_rank": [96], "index_n_heads": [8], "index_head_dim": [96]}
LINEAR = {
    "attention_bias": [False],
    "full_attention_interval": [1, 2, 3],
    "linear_num_value_heads": [16, 48],
    "linear_key_head_dim": [64],
    "linear_conv_kernel_dim": [3],
    "num_experts": [16],
}
SOME_DENSE = {"num_experts": [16], "decoder_sparse_step": [1, 2], "mlp_only_layers": [[0], [1, 3]]}
EXPERTS_OF_GEMMA = {
    "num_hidden_layers": 12,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}
OWN = {
    "mixtral": {"num_local_experts": [4]},
    "qwen3_moe": SOME_DENSE,
    "qwen3_vl_moe_text": SOME_DENSE,
    "qwen3_next": LINEAR,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR,
    "gemma4_text": {
        "num_hidden_layers": [12, 14, 18],
        "hidden_size_per_layer_input": [0, 0, 64],
        "num_kv_shared_layers": [0, 2, 5],
        "use_double_wide_mlp": [True],
        "attention_k_eq_v": [True],
        "num_global_key_value_heads": [1],
        "global_head_dim": [64],
    },
    "kimi_k2": LATENT,
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED | {"index_topk_freq": [2, 3], "index_skip_topk_offset": [1, 3]},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "gpt_oss": {"num_local_experts": [8]},
    "llama4_text": {
        "interleave_moe_layer_step": [1, 2, 3],
        "intermediate_size_mlp": [640],
        "moe_layers": [[1, 2]],
    },
    "gpt2": {"n_inner": [None, 700], "n_positions": [256]},
}


def random_config(generator: random.Random, kind: str) -> dict[str, object]:
    config = {
        "model_type": kind,
        "hidden_size": 1024,
        "num_attention_heads": HEADS,
        "num_hidden_layers": generator.choice([1, 3, 4, 4, 6, 7]),
    }
    choices = COMMON | OWN.get(kind, {})
    for key, values in choices.items():
        if generator.random() < CHANCE_OF_A_KEY:
            config[key] = generator.choice(values)
    if kind == "gemma4_text" and generator.random() < 0.3:
        config |= EXPERTS_OF_GEMMA
    if "kv_lora_rank" in choices:  # latent attention does not group its heads
        config["num_key_value_heads"] = HEADS
    return config


def wrapped(generator: random.Random, kind: str) -> dict[str, object]:
    config = {"model_type": kind, "text_config": random_config(generator, WRAPPERS[kind])}
    if generator.random() < CHANCE_OF_A_KEY:
        config["tie_word_embeddings"] = generator.choice([True, False])
    return config


def saved_again(config: dict[str, object]) -> dict[str, object]:
    """With every default and every layer spelt out, as a fine-tuned model has it."""
    text = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_json_string()
    return json.loads(text)


def count_parameters(config: dict[str, object]) -> int:
    """Those of the language model."""
    model_config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):  # shapes alone, with no memory behind them
        if config["model_type"] not in WRAPPERS:
            model = transformers.AutoModelForCausalLM.from_config(model_config)
            return sum(parameter.numel() for parameter in model.parameters())
        model = transformers.AutoModelForImageTextToText.from_config(model_config)
    parts = torch.nn.ModuleList([model.model.language_model, model.lm_head])
    return sum(parameter.numel() for parameter in parts.parameters())


def main() -> None:
    generator = random.Random(0)
    for kind in (*KINDS, *WRAPPERS):
        draw = wrapped if kind in WRAPPERS else random_config
        for number in range(CONFIGS_PER_KIND):
            config = draw(generator, kind)
            try:
                if number < SAVED_AGAIN:
                    config = saved_again(config)
                print(json.dumps({"parameters": count_parameters(config), "config": config}))
            except Exception as error:
                print(f"transformers refuses {config}: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
