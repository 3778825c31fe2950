# Stand-ins for the configs of the models that recipes.py meets, written by a language model from memory and so only
# approximate. A space depends on little more than the kind of attention, the experts, the MTP heads and the rough size.
# A key is a part of a model's name, and the first that matches counts. FP8 or NVFP4 in a name quantizes it.
Qwen3-8B: &qwen3
  {model_type: qwen3, hidden_size: 4096, num_hidden_layers: 36, num_attention_heads: 32, num_key_value_heads: 8,
   head_dim: 128, intermediate_size: 12288, vocab_size: 151936, max_position_embeddings: 40960}
Qwen3-14B: {<<: *qwen3, hidden_size: 5120, num_hidden_layers: 40, num_attention_heads: 40, intermediate_size: 17408}
Qwen3-235B:
  {<<: *qwen3, model_type: qwen3_moe, num_hidden_layers: 94, num_attention_heads: 64, num_key_value_heads: 4,
   num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 1536}
Qwen3.5-9B: &hybrid
  {<<: *qwen3, model_type: qwen3_5, num_hidden_layers: 32, num_attention_heads: 16, num_key_value_heads: 4,
   head_dim: 256, vocab_size: 248320, full_attention_interval: 4, linear_num_key_heads: 16, linear_key_head_dim: 128,
   linear_num_value_heads: 32, linear_value_head_dim: 128, mtp_num_hidden_layers: 1}
Qwen3.5-397B:
  {<<: *hybrid, model_type: qwen3_5_moe, num_hidden_layers: 60, num_attention_heads: 32, num_key_value_heads: 2,
   linear_num_value_heads: 64, num_experts: 512, num_experts_per_tok: 10, moe_intermediate_size: 1024,
   shared_expert_intermediate_size: 1024}
Llama-3.1-8B: &llama {<<: *qwen3, model_type: llama, num_hidden_layers: 32, intermediate_size: 14336, vocab_size: 128256}
Llama-3.3-70B: {<<: *llama, hidden_size: 8192, num_hidden_layers: 80, num_attention_heads: 64, intermediate_size: 28672}
gpt-oss-120b:
  {<<: *qwen3, model_type: gpt_oss, hidden_size: 2880, num_attention_heads: 64, head_dim: 64, intermediate_size: 2880,
   vocab_size: 201088, num_local_experts: 128, num_experts_per_tok: 4, quantization_config: {quant_method: mxfp4}}
MiniMax-M2:
  {<<: *qwen3, model_type: minimax_m2, hidden_size: 3072, num_hidden_layers: 62, num_attention_heads: 48,
   intermediate_size: 1536, vocab_size: 200064, num_local_experts: 256, num_experts_per_tok: 8,
   quantization_config: &fp8 {quant_method: fp8, weight_block_size: [128, 128]}}
GLM-4.7:
  {<<: *qwen3, model_type: glm4_moe, hidden_size: 5120, num_hidden_layers: 92, num_attention_heads: 96,
   n_routed_experts: 160, num_experts_per_tok: 8, moe_intermediate_size: 1536, first_k_dense_replace: 3,
   n_shared_experts: 1, num_nextn_predict_layers: 1}
DeepSeek-R1: &deepseek
  {model_type: deepseek_v3, hidden_size: 7168, num_hidden_layers: 61, num_attention_heads: 128, v_head_dim: 128,
   kv_lora_rank: 512, q_lora_rank: 1536, intermediate_size: 18432, vocab_size: 129280, n_routed_experts: 256,
   num_experts_per_tok: 8, moe_intermediate_size: 2048, first_k_dense_replace: 3, n_shared_experts: 1,
   num_nextn_predict_layers: 1, max_position_embeddings: 163840, quantization_config: *fp8}
DeepSeek-V3.2: &sparse {<<: *deepseek, model_type: deepseek_v32, index_topk: 2048, index_head_dim: 128, index_n_heads: 64}
GLM-5: {<<: *sparse, model_type: glm_moe_dsa, hidden_size: 6144, num_hidden_layers: 78, num_attention_heads: 64}
