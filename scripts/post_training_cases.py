"""Print the launches that `make record-post-training` has MaxText's post-trainers set up."""

SMALL = (
    "base_emb_dim=64 base_mlp_dim=128 base_num_query_heads=4 base_num_kv_heads=2 head_dim=16 "
    "base_num_decoder_layers=3 vocab_size=256 max_target_length=512 per_device_batch_size=1 "
    "attention=dot_product override_model_config=true"
)
LORA = "lora.enable_lora=true lora.lora_rank=8"
PAIR = (
    "'student_overrides={model_name: default}' "
    "'teacher_overrides={model_name: default, load_parameters_path: /teacher}'"
)
CASES = {
    "sft model_name=llama3.1-8b": [
        "",
        "gradient_accumulation_steps=4 weight_dtype=bfloat16",
        "opt_type=sgd ici_tensor_parallelism=2",
        "mu_dtype=bfloat16 trainable_parameters_mask=mlp",
        LORA,
        f"{LORA} scan_layers=false",
        f"{LORA} dtype=float32",
        f"{LORA} weight_dtype=bfloat16",
        f"{LORA} weight_dtype=bfloat16 gradient_accumulation_steps=2",
        f"{LORA} weight_dtype=bfloat16 lora.lora_module_path=nothing",
        f"{LORA} weight_dtype=bfloat16 lora.lora_module_path=wo",
        f"{LORA} weight_dtype=bfloat16 lora.lora_rank=0",
        "optimizer_memory_host_offload=true",
    ],
    f"sft {LORA}": [
        "model_name=qwen3-0.6b",
        "model_name=gemma3-4b base_num_decoder_layers=6",
        "model_name=gemma2-2b",
        "model_name=mistral-7b",
        "model_name=qwen3-30b-a3b base_moe_mlp_dim=128 num_experts=8 sparse_matmul=false",
    ],
    "dpo model_name=qwen3-0.6b": [
        "",
        "dpo.algo=orpo",
        "gradient_accumulation_steps=2 weight_dtype=bfloat16",
        LORA,
        "optimizer_memory_host_offload=true",
        "num_vocab_tiling=2",
        "ici_context_parallelism=2",
        "packing=true",
    ],
    f"distill {PAIR}": [
        "",
        "gradient_accumulation_steps=4",
        "gradient_accumulation_steps=4 weight_dtype=bfloat16",
        "student_params_to_update=[mlp]",
        "student_params_to_update=[mlp] gradient_accumulation_steps=2",
        "optimizer_memory_host_offload=true",
        "'lora={enable_lora: true, lora_rank: 8}'",
        "opt_type=muon decoder_block=llama2",
        "ici_context_parallelism=2",
        "'teacher_overrides={model_name: default, load_parameters_path: /t, vocab_size: 512}'",
    ],
    "rl model_name=llama3.1-8b": [
        "",
        "opt_type=sgd mu_dtype=float32",
        "use_pathways=false weight_dtype=float32",
        LORA,
        "optimizer_memory_host_offload=true",
        "num_vocab_tiling=2",
        "ici_context_parallelism=2",
        "rollout_tensor_parallelism=3",
        "rollout_tensor_parallelism=-1",
        "rollout_tensor_parallelism=2 rollout_data_parallelism=1",
    ],
}

if __name__ == "__main__":
    for start, changes in CASES.items():
        for change in changes:
            print(start, SMALL, change)
