"""The fields of OpenAI, vLLM and SGLang that would change the output, and are not implemented.

Each has the values that ask for nothing, as null does. Any other value is refused. A field that
is neither here nor implemented is ignored, which is right for hints such as `user`.
"""

from splitserve.router.http.bodies import asking_for

# They change the prompt, so they matter to /tokenize too.
OF_PROMPTS = {
    **asking_for("a template of the request's own", chat_template=[]),
    **asking_for("documents beside the messages", documents=[[]], doc_split_options=[{}]),
    **asking_for("a special task", task=[]),
    **asking_for("the older form of tools", functions=[[]], function_call=["none", "auto"]),
    **asking_for("a prompt to be cut short", truncate_prompt_tokens=[]),
    **asking_for("a prompt in another form", prompt_embeds=[], input_ids=[]),
    **asking_for("text to be inserted", suffix=[""]),
    **asking_for("a session kept by the server", session_params=[{}]),
    **asking_for(
        "images to be prepared in another way",
        mm_processor_kwargs=[{}],
        images_config=[{}],
        max_dynamic_patch=[],
        min_dynamic_patch=[],
    ),
}
OF_GENERATION = {
    **OF_PROMPTS,
    **asking_for("an adapter other than by `model`", lora_path=["", [], [None]], lora_request=[]),
    **asking_for("beam search", use_beam_search=[False], beam_width=[1], length_penalty=[1]),
    **asking_for("another way to stop", stop_regex=["", []], repetition_detection=[{}]),
    **asking_for("a structural tag", structural_tag=[]),
    **asking_for("other white space in JSON", guided_whitespace_pattern=[]),
    **asking_for("a watermark", watermarking=[False], watermark=[{}, {"enabled": False}]),
    **asking_for("output other than text", audio=[], modalities=[["text"]], detokenize=[True]),
    **asking_for("a level of verbosity", verbosity=["medium"]),
    **asking_for("a web search", web_search_options=[]),
    **asking_for("moderation", moderation=[]),
    **asking_for("sampling options in an object of their own", sampling_params=[{}]),
    **asking_for(
        "code to be run on the logits",
        logits_processors=[[]],
        custom_logit_processor=["", [], [None]],
        custom_params=[{}],
        vllm_xargs=[{}],
    ),
    **asking_for(
        "another server's handoff",
        kv_transfer_params=[{}],
        ec_transfer_params=[{}],
        bootstrap_host=[],
        bootstrap_port=[],
        bootstrap_room=[],
    ),
    **asking_for(
        "another kind of logprob",
        sampling_logprobs_mode=[],
        logprob_token_ids=[[]],
        prompt_logprob_token_ids=[[]],
        token_ids_logprob=[[]],
        return_logprob=[False],
        top_logprobs_num=[0],
        return_tokens_as_token_ids=[False],
        return_flat_raw_output_top_logprobs=[False],
    ),
    **asking_for(
        "further data in the reply",
        return_cached_tokens_details=[False],
        return_flat_raw_sampling_mask=[False],
        return_hidden_states=[False],
        return_input_ids_in_sglext=[False],
        return_meta_info=[False],
        return_output_ids_in_sglext=[False],
        return_prompt_text=[False],
        return_prompt_token_ids=[False],
        routed_experts_prompt_start=[0],
        routed_experts_start_len=[0],
        return_sampling_mask=[False],
        return_spec_tokens_details=[False],
        return_token_offsets=[False],
        return_weight_versions=[False],
    ),
}
OF_COMPLETIONS = {
    **OF_GENERATION,
    **asking_for(
        "a feature of chats in a completion",
        top_logprobs=[0],
        tools=[[]],
        tool_choice=["none", "auto"],
        chat_template_kwargs=[{}],
        reasoning_effort=["none"],
        thinking_token_budget=[-1],
    ),
}
OF_CHATS = {**OF_GENERATION, **asking_for("a chat to be echoed", echo=[False])}
# They change nothing on a model that does not think.
OF_THINKING_MODELS = asking_for(
    "the thinking to be delivered in another way",
    include_reasoning=[True],
    separate_reasoning=[True],
    stream_reasoning=[True],
)

OF_STREAM_OPTIONS = asking_for("further data in the reply", include_internal_content=[False])
OF_STRUCTURED_OUTPUTS = {
    **asking_for("a structural tag", structural_tag=[""]),
    **asking_for("a change to the schema", disable_additional_properties=[False]),
    **asking_for(
        "other white space in JSON", whitespace_pattern=[], disable_any_whitespace=[False]
    ),
}
OF_THINKING_OPTIONS = asking_for("the thinking to be left out", exclude=[False])
