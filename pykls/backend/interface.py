"""All that we use of llama-cpp-python's binding. A test holds our code to these lists."""

# Each function, less its prefix, under the kinds of its result and its arguments: void, bool,
# 32-bit integer, size_t (z), float, pointer, or a struct by value.
FUNCTIONS = {
    "v()": "backend_init",
    "z()": "max_devices",
    "p()": "print_system_info sampler_init_greedy",
    "s()": """context_default_params model_default_params model_quantize_default_params
        sampler_chain_default_params""",
    "v(p)": "free model_free sampler_free sampler_reset",
    "b(p)": "model_is_hybrid model_is_recurrent vocab_get_add_bos",
    "i(p)": """model_n_cls_out model_n_ctx_train model_n_embd_out model_n_swa n_batch n_ctx
        n_ctx_seq n_seq_max pooling_type sampler_chain_n vocab_bos vocab_eos vocab_n_tokens""",
    "z(p)": "state_get_size",
    "p(p)": "get_memory get_model model_get_vocab sampler_clone",
    "p(i)": "sampler_init_dist sampler_init_top_k",
    "p(f)": "sampler_init_temp sampler_init_top_n_sigma",
    "v(s)": "batch_free",
    "p(s)": "sampler_chain_init",
    "v(pb)": "memory_clear set_embeddings",
    "v(pi)": "sampler_accept",
    "v(pii)": "set_n_threads",
    "v(pp)": "log_get log_set sampler_apply sampler_chain_add",
    "b(pi)": "vocab_is_eog",
    "i(pi)": "memory_seq_pos_max memory_seq_pos_min vocab_get_attr",
    "i(ps)": "decode",
    "p(pi)": "get_embeddings_seq get_logits_ith sampler_chain_remove vocab_get_text",
    "p(pp)": "adapter_lora_init sampler_init vocab_get_suppress_tokens",
    "p(ps)": "init_from_model model_load_from_file",
    "p(fz)": "sampler_init_min_p sampler_init_top_p sampler_init_typical",
    "i(ppp)": "model_quantize",
    "z(pii)": "state_seq_get_size_ext",
    "z(ppz)": "state_get_data state_set_data",
    "p(fff)": "sampler_init_temp_ext",
    "p(iff)": "sampler_init_mirostat_v2",
    "p(iip)": "sampler_init_logit_bias",
    "p(ppp)": "sampler_init_grammar",
    "s(iii)": "batch_init",
    "b(piii)": "memory_seq_rm",
    "i(ppzp)": "set_adapters_lora",
    "p(ffzi)": "sampler_init_xtc",
    "v(piiii)": "memory_seq_cp",
    "z(ppzii)": "state_seq_get_data_ext state_seq_set_data_ext",
    "p(iifff)": "sampler_init_penalties",
    "p(iiffi)": "sampler_init_mirostat",
    "i(pipiib)": "token_to_piece",
    "i(ppipibb)": "tokenize",
    "p(pffiipz)": "sampler_init_dry",
}

# The fields that we read or set. ctypes would take a name that a struct lacks, and ignore it.
STRUCTS = {
    "llama_batch": "logits n_seq_id n_tokens pos seq_id token",
    "llama_context_params": """cb_eval cb_eval_user_data embeddings flash_attn_type kv_unified
        n_batch n_ctx n_seq_max n_threads n_threads_batch n_ubatch op_offload pooling_type
        swa_full type_k type_v""",
    "llama_logit_bias": "bias token",
    "llama_model_imatrix_data": "data name size",
    "llama_model_params": """devices load_mode n_gpu_layers no_alloc tensor_buft_overrides
        tensor_split use_extra_bufts vocab_only""",
    "llama_model_quantize_params": """allow_requantize dry_run ftype imatrix keep_split nthread
        tt_overrides""",
    "llama_model_tensor_override": "pattern type",
}

OTHER_NAMES = """
    GGML_TYPE_COUNT LLAMA_ATTENTION_TYPE_CAUSAL LLAMA_ATTENTION_TYPE_UNSPECIFIED LLAMA_DEFAULT_SEED
    LLAMA_FLASH_ATTN_TYPE_AUTO LLAMA_FLASH_ATTN_TYPE_DISABLED LLAMA_FLASH_ATTN_TYPE_ENABLED
    LLAMA_LOAD_MODE_NONE LLAMA_POOLING_TYPE_CLS LLAMA_POOLING_TYPE_MEAN LLAMA_POOLING_TYPE_NONE
    LLAMA_POOLING_TYPE_RANK LLAMA_SPLIT_MODE_LAYER LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
    LLAMA_TOKEN_ATTR_CONTROL LLAMA_TOKEN_ATTR_UNKNOWN LLAMA_TOKEN_ATTR_USER_DEFINED
    ChatCompletionRequestMessage Llama LlamaState MinTokensLogitsProcessor
    ggml_backend_sched_eval_callback llama_log_callback llama_sampler_p_ctypes llama_token
    _logger.llama_log_callback _logger.logger _logger.set_verbose llama_cpp._lib
    llama_chat_format.get_chat_completion_handler llama_grammar.json_schema_to_gbnf
    llama_tokenizer.LlamaTokenizer
"""

# Only the drop-in needs these: the methods of `Llama`, each with the arguments that we look up,
# and the attributes that its constructor sets.
_SAMPLING = """frequency_penalty grammar logits_processor min_p mirostat_eta mirostat_mode
    mirostat_tau repeat_penalty top_k top_p typical_p"""
LLAMA_METHODS = {
    "__init__": """embedding flash_attn kv_overrides n_batch n_ctx n_gpu_layers n_threads
        n_threads_batch n_ubatch offload_kqv pooling_type split_mode tensor_split tokenizer type_k
        type_v verbose vocab_only""",
    "create_chat_completion": "function_call functions messages response_format tool_choice tools",
    "create_completion": f"""{_SAMPLING} echo logprobs max_tokens model prompt seed stop
        stopping_criteria stream suffix""",
    "generate": f"{_SAMPLING} reset stopping_criteria tokens",
    "sample": f"{_SAMPLING} idx",
}
LLAMA_ATTRIBUTES = "_chat_handlers _logits_all _n_ctx _requires_eval _seed"
