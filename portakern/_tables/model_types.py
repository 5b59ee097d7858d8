"""What each ``model_type`` implies, as data. A test holds it to transformers.

Each row is ``Model(theta, head, length, ...)`` for the types that it names. One around
a text model shares that model's row, or is left out if that type is its own + "_text".
"""

from dataclasses import replace

from portakern._tables.loading import Values
from portakern._tables.model import (
    FULL,
    HEAD,
    HEADS,
    LATENT_HEAD,
    LENGTH,
    ORIGINAL_LENGTH,
    SHARE,
    SLIDING,
    THETA,
    WIDTH,
    Layer,
    Model,
    fixed,
    keyed,
)


def _llama3(
    theta: float, factor: float, low: float, high: float, length: int
) -> Values:
    ramp = {"low_freq_factor": low, "high_freq_factor": high, ORIGINAL_LENGTH: length}
    return {"rope_type": "llama3", THETA: theta, "factor": factor} | ramp


def _yarn(factor: float, length: int, **more: float) -> Values:
    return {"rope_type": "yarn", "factor": factor, ORIGINAL_LENGTH: length} | more


_GEMMA3 = {
    FULL: keyed(THETA, 1e6, scaled=True),
    SLIDING: keyed("rope_local_base_freq", 1e4),
}
_WIDE = {HEAD: ("global_head_dim", 512)}
_GEMMA4 = {
    FULL: replace(fixed(1e6, 0.25, "proportional"), own=_WIDE),
    SLIDING: fixed(1e4),
}
_MODERNBERT = {
    FULL: keyed("global_rope_theta", 16e4, scaled=True),
    SLIDING: keyed("local_rope_theta", 1e4, scaled=True),
}
_FULL_SCALED = {FULL: Layer(scaled=True), SLIDING: Layer()}
_DEEPSEEK4 = {
    "main": Layer(),
    "compress": replace(
        keyed("compress_rope_theta", 16e4, scaled=True),
        scaled_defaults={"yarn": {"attention_factor": 1}},
    ),
}
_DOTS3 = {
    "indexed_attention": Layer(scaled=True),
    FULL: Layer(scaled=True),
    SLIDING: Layer(
        {THETA: ("swa_rope_theta", 5e4), LATENT_HEAD: ("swa_qk_rope_head_dim", 64)},
        scaled=True,
    ),
}
_NEOMME = {
    FULL: Layer({THETA: (THETA, 1e6), SHARE: (SHARE, 0.25)}),
    SLIDING: keyed(THETA, 1e4),
}
_GPT_NAMES = {WIDTH: "n_embd", HEADS: "n_head", LENGTH: "n_positions"}
_NEOX_NAMES = {THETA: "rotary_emb_base", SHARE: "rotary_pct"}
_SCALING = "rope_scaling", "rope_parameters"
_ALL = THETA, *_SCALING
_ALPHA = {"dynamic": "ntk_alpha", "xdrope": "ntk_alpha"}
_SPEECH = Model(
    1e4,
    names={THETA: "rotary_embedding_base"},
    drops=_ALL,
    ignores=(HEAD,),
    needs=("position_embeddings_type", "rotary"),
)


# fmt: off
_ROWS: list[tuple[str, Model]] = [
    # The whole head turns
    ("voxtral_realtime_encoder", Model(1e4, 64, 1500)),
    ("neucodec xcodec2", Model(1e4, 64, 4096)),
    ("qwen2_5_omni_dit", Model(1e4, 64, 32768)),
    ("timesfm2_5", Model(1e4, 80, 16384)),
    ("dia_encoder", Model(1e4, 128, 1024)),
    ("hrm_text", Model(1e4, 128, 2048)),
    ("dia_decoder", Model(1e4, 128, 3072)),
    ("afmoe", Model(1e4, 128, 16384)),
    ("internlm3 llava_onevision1_5 ovis2_5 qianfan_ocr qwen3 "
     "qwen3_omni_moe_talker_code_predictor", Model(1e4, 128, 32768)),
    ("molmo2_text", Model(1e4, 128, 36864)),
    ("iquestcoder lara_mini", Model(1e4, 128, 131072)),
    ("flint kolibri1 kolibri1_1", Model(1e4, 128, 262144)),
    ("seed_oss", Model(1e4, 128, 524288)),
    ("colpali gemma gemma2 paligemma pi0 pi05 t5_gemma_module vaultgemma",
     Model(1e4, 256, 8192)),
    ("mimi mimi_decoder mimi_encoder pocket_tts_audio_tokenizer "
     "pocket_tts_audio_tokenizer_decoder pocket_tts_audio_tokenizer_encoder",
     Model(1e4, (512, 8), 8000)),
    ("lasr_encoder", Model(1e4, (512, 8), 10000)),
    ("nanochat", Model(1e4, (768, 6), 2048)),
    ("doge", Model(1e4, (1024, 8), 2048)),
    ("cohere_asr_v2_encoder", Model(1e4, (1280, 8), 5000)),
    ("blt_patcher eurobert gradium_phonon_tts", Model(1e4, (768, 12), 8192)),
    ("pocket_tts", Model(1e4, (1024, 16), 8192)),
    ("granite_docling_text", Model(1e4, (1024, 16), 32768)),
    ("unlimited_ocr_text", Model(1e4, (1280, 10), 32768)),
    ("olmoe", Model(1e4, (2048, 16), 4096)),
    ("qwen2_moe", Model(1e4, (2048, 16), 32768)),
    ("kyutai_speech_to_text", Model(1e4, (2048, 32), 750)),
    ("diffllama", Model(1e4, (2048, 32), 2048)),
    ("qwen3_moe", Model(1e4, (2048, 32), 32768)),
    ("granite_swa", Model(1e4, (2560, 20), 8192)),
    ("arcee", Model(1e4, (2560, 32), 4096)),
    ("esmc", Model(1e4, (2560, 40), 2048)),
    ("starcoder2", Model(1e4, (3072, 24), 4096)),
    ("jais2", Model(1e4, (3328, 26), 8192)),
    ("olmo_hybrid", Model(1e4, (3840, 30), 65536)),
    ("aria_text deepseek_ocr2_text deepseek_vl deepseek_vl_hybrid exaone4 exaone4_5 "
     "exaone_moe granite granite4_vision_text granite_speech granite_speech_plus "
     "granitemoe granitemoe_swa granitemoeshared hyperclovax hyperclovax_vision_v2 "
     "idefics idefics3 janus llama llava llava_next llava_next_video olmo olmo2 "
     "perception_lm smolvlm video_llava vipllava", Model(1e4, (4096, 32), 2048)),
    ("moshi", Model(1e4, (4096, 32), 3000)),
    ("chameleon", Model(1e4, (4096, 32), 4096)),
    ("falcon_h1", Model(1e4, (4096, 32), 8192)),
    ("audioflamingo3 deepseek_ocr2_encoder internvl llava_onevision musicflamingo "
     "ovis2 qwen2 qwen2_audio vibevoice vibevoice_asr video_llama_3",
     Model(1e4, (4096, 32), 32768)),
    ("ministral mistral voxtral_realtime_text", Model(1e4, (4096, 32), 131072)),
    ("dots1", Model(1e4, (4608, 32), 2048)),
    ("aya_vision cohere2 cohere2_vision", Model(1e4, (8192, 64), 8192)),
    ("pe_audio_encoder pe_audio_video_encoder pe_video_encoder",
     Model(2e4, 128, 10000)),
    ("jina_embeddings_v3", Model(2e4, (1024, 16), 8194)),
    ("helium", Model(1e5, 128, 4096)),
    ("gte", Model(16e4, (768, 12), 8192)),
    ("ernie4_5 llama4_text muse_glimmer_assistant", Model(5e5, 128, 131072)),
    ("csm_depth_decoder_model", Model(5e5, (1024, 8), 33)),
    ("blt_local_decoder blt_local_encoder", Model(5e5, (1024, 16), 24576)),
    ("blt_global_transformer", Model(5e5, (2048, 16), 4096)),
    ("csm", Model(5e5, (2048, 32), 2048)),
    ("bitnet", Model(5e5, (2560, 20), 2048)),
    ("ernie4_5_moe", Model(5e5, (2560, 20), 131072)),
    ("exaone flex_olmo", Model(5e5, (4096, 32), 4096)),
    ("EvollaModel evolla", Model(5e5, (4096, 32), 8192)),
    ("mllama mllama_text_model", Model(5e5, (4096, 32), 131072)),
    ("cohere", Model(5e5, (8192, 64), 8192)),
    ("lfm2_moe", Model(1e6, (2048, 32), 128000)),
    ("lfm2 lfm2_vl", Model(1e6, (2560, 32), 128000)),
    ("emu3 emu3_text_model", Model(1e6, (4096, 32), 9216)),
    ("minimax mixtral phimoe", Model(1e6, (4096, 32), 131072)),
    ("smollm3", Model(2e6, (2048, 16), 32768)),
    ("molmo3_text", Model(5e6, 128, 16384)),
    ("minicpm5_moe", Model(5e6, 128, 524288)),
    ("hy_v3", Model(11158840, 128, 131072)),
    # Part of each head may turn
    ("cohere_asr_v2_decoder", Model(1e4, 128, 4096, share=1)),
    ("glm glm4", Model(1e4, 128, 131072, share=0.5)),
    ("qwen3_next", Model(1e4, 256, 32768, share=0.25)),
    ("nemotron3_diarization_audio", Model(1e4, (512, 8), 5000, share=1)),
    ("glmasr_encoder", Model(1e4, (1280, 20), 1500, share=0.5)),
    ("phi", Model(1e4, (2048, 32), 2048, share=0.5)),
    ("recurrent_gemma", Model(1e4, (2560, 10), share=0.5)),
    ("stablelm", Model(1e4, (2560, 32), 4096, share=0.25)),
    ("fuyu persimmon", Model(1e4, (4096, 64), 16384, share=0.5)),
    ("glm4_moe", Model(1e4, (4096, 96), 131072, share=0.5)),
    ("nemotron", Model(1e4, (6144, 48), 4096, share=0.5)),
    ("param2moe", Model(5e5, 64, 32768, share=1)),
    ("solar_open", Model(1e6, 128, 131072, share=1)),
    ("minimax_m2", Model(5e6, 128, 196608, share=1)),
    ("sarvam_moe", Model(8e6, 64, 131072, share=1)),
    # Latent attention
    ("minicpm3", Model(1e4, 32, 32768, latent=True)),
    ("axk2", Model(1e4, 32, 131072, latent=True)),
    ("deepseek_v2", Model(1e4, 64, 2048, latent=True)),
    ("deepseek_v3 kimi_k25", Model(1e4, 64, 4096, latent=True)),
    ("axk1", Model(1e4, 64, 32768, latent=True)),
    ("youtu", Model(1e4, 64, 131072, latent=True)),
    ("deepseek_v32", Model(1e4, 64, 163840, latent=True)),
    ("glm4_moe_lite glm_moe_dsa", Model(1e4, 64, 202752, latent=True)),
    ("hy_v4", Model(1e4, 64, 262144, latent=True)),
    ("longcat_flash", Model(1e7, 64, 131072, latent=True)),
    # Scaled, or otherwise set, unless the file has RoPE parameters
    ("mistral4",
     Model(1e4, 64, 1048576, latent=True,
           preset=_yarn(128, 8192, rope_theta=1e4, mscale=1, mscale_all_dim=1))),
    ("muse_spark_text",
     Model(1e4, 64, 1048576, preset={THETA: 5e5}, ignores=("layer_rope_theta",))),
    ("higgs_audio_v2",
     Model(1e4, 128, 2048, preset=_llama3(5e5, 32, 0.125, 0.5, 1024))),
    ("ministral3",
     Model(1e4, 128, 262144,
           preset=_yarn(16, 16384, rope_theta=1e6, mscale=1, mscale_all_dim=1))),
    ("moonshine_streaming",
     Model(1e4, (320, 8), 4096, share=1, preset={THETA: 1e4, SHARE: 0.8})),
    ("nemotron3_5_transcribe_asr_audio",
     Model(1e4, (1280, 10), 5000, share=1, preset={THETA: 1e4, SHARE: 0.5})),
    ("nemotron3_5_transcribe_word_timestamp",
     Model(1e4, (1280, 16), 5000, share=1, preset={THETA: 1e4, SHARE: 0.5})),
    ("gpt_oss openai_privacy_filter",
     Model(15e4, 64, 131072, preset=_yarn(32, 4096, truncate=False))),
    ("cwm", Model(1e6, 128, 131072, preset=_llama3(1e6, 16, 1, 4, 8192))),
    ("apertus apertus1p5_text",
     Model(12e6, (4096, 32), 65536, preset=_llama3(12e6, 8, 1, 4, 8192))),
    # Layers that differ
    ("gemma3n_text", Model(None, 256, 32768, layers=_GEMMA3)),
    ("gemma3_text shieldgemma2 t5gemma2_decoder t5gemma2_encoder t5gemma2_text",
     Model(None, 256, 131072, layers=_GEMMA3)),
    ("colmodernvbert modernbert modernbert-decoder modernvbert",
     Model(None, (768, 12), 8192, layers=_MODERNBERT)),
    ("beam", Model(1e4, 128, 8192, layers={SLIDING: fixed(1e4)})),
    ("step3p5 step3p7",
     Model(1e4, 128, 128000, share=1, layers=_FULL_SCALED,
           names={SHARE: "partial_rotary_factors"}, drops=(SHARE,))),
    ("zaya",
     Model(1e4, 128, 131072, share=1,
           layers={"hybrid": fixed(5e6, 0.5), "hybrid_sliding": fixed(1e4, 0.5)})),
    ("mellum",
     Model(1e4, 128, 131072, share=1, layers={FULL: fixed(5e5), SLIDING: fixed(1e4)},
           drops=(SHARE,))),
    ("laguna",
     Model(1e4, 128, 131072, share=1,
           layers={FULL: fixed(5e5, 0.5), SLIDING: fixed(1e4, 1)})),
    ("mimo_v2_flash",
     Model(1e4, 192, 131072, share=0.334,
           layers={FULL: keyed(THETA, 5e6), SLIDING: keyed("swa_rope_theta", 1e4)},
           drops=(SHARE,))),
    ("dory", Model(1e4, 256, 8192, layers={FULL: fixed(1e7), SLIDING: fixed(1e4)})),
    ("gemma4_text", Model(1e4, 256, 131072, layers=_GEMMA4)),
    ("diffusion_gemma_text", Model(1e4, 256, 131072, share=1, layers=_GEMMA4)),
    ("gemma4_unified_assistant gemma4_unified_text",
     Model(1e4, 256, 262144, layers=_GEMMA4)),
    ("embedding_gemma2_text",
     Model(1e4, 256, 262144,
           layers={FULL: replace(fixed(1e6), own=_WIDE), SLIDING: fixed(1e4)})),
    ("deepseek_v4", Model(1e4, 512, 1048576, share=0.125, layers=_DEEPSEEK4)),
    ("ultrabert ultravbert",
     Model(1e4, (4096, 32), 32768,
           layers={FULL: keyed(THETA, 256e4), SLIDING: keyed(THETA, 1e4)})),
    ("olmo3", Model(5e5, (4096, 32), 2048, layers=_FULL_SCALED)),
    ("liquid_codec_encoder", Model(1e6, 64, 131072, layers={FULL: fixed(1e6, 1)})),
    ("liquid_codec_decoder", Model(1e6, 64, 131072, layers={SLIDING: fixed(1e6, 1)})),
    ("lfm3 lfm3_vl",
     Model(1e6, 128, 128000,
           layers={FULL: fixed(1e6, 0.5, "proportional"), SLIDING: fixed(1e4)})),
    ("ergo", Model(1e6, (8192, 64), 524288, layers={SLIDING: Layer(scaled=True)})),
    ("dots3_note_text", Model(8e7, 64, 524288, latent=True, layers=_DOTS3)),
    # M-RoPE
    ("neomme",
     Model(None, 64, 16384, share=1, order="two axes", layers=_NEOMME, drops=(SHARE,))),
    ("hy_v4_vl_text",
     Model(1e4, 64, 262144, latent=True, order="turns", sections=(12, 10, 10))),
    ("jev minicpm_ocr minicpmv4_6 minicpmv4_7 qwen3_5_moe_text qwen3_5_text",
     Model(1e4, 256, 32768, share=0.25, order="turns", sections=(11, 11, 10))),
    ("qwen4_exp_text qwen4_moe_text qwen4_text",
     Model(1e4, 256, 32768, share=1, order="turns", sections=(11, 11, 10))),
    ("qwen3_omni_moe_talker_text",
     Model(1e4, (1024, 16), 32768, order="turns", sections=(24, 20, 20))),
    ("glm_ocr_text",
     Model(1e4, (1024, 16), 131072, share=1, order="blocks", sections=(8, 12, 12))),
    ("hunyuan_vl_text",
     Model(1e4, (4096, 32), 2048, order="own", types=_ALPHA,
           ignores=("xdrope_section",))),
    ("glm46v glm4v_text glmga",
     Model(1e4, (4096, 32), 32768, share=1, order="blocks", sections=(8, 12, 12))),
    ("glm_image_text",
     Model(1e4, (4096, 32), 131072, share=1, order="blocks", sections=(8, 12, 12))),
    ("glm4v_moe_text",
     Model(1e4, (4096, 96), 65536, share=0.5, order="blocks", sections=(8, 12, 12))),
    ("cohere_compass_text",
     Model(1e4, (8192, 64), 8192, order="turns", sections=(24, 20, 20))),
    ("cosmos3_omni qwen3_vl_text",
     Model(5e5, 128, 128000, order="turns", sections=(24, 20, 20))),
    ("paddleocr_vl_text",
     Model(5e5, 128, 131072, order="blocks", sections=(16, 24, 24))),
    ("qwen3_vl_moe_text",
     Model(5e5, (2048, 16), 128000, order="turns", sections=(24, 20, 20))),
    ("ernie4_5_vl_moe_text",
     Model(5e5, (2560, 20), 131072, order="time last", sections=(22, 22, 20))),
    ("qwen2_5_omni_talker",
     Model(1e6, 128, 32768, order="blocks", sections=(16, 24, 24))),
    ("qwen3_omni_moe_text qwen3_omni_moe_thinker",
     Model(1e6, (2048, 28), 32768, order="turns", sections=(24, 20, 20))),
    ("qwen2_5_omni_text qwen2_5_omni_thinker",
     Model(1e6, (3584, 28), 32768, order="blocks", sections=(16, 24, 24))),
    ("colqwen2 qwen2_5_vl_text qwen2_vl_text",
     Model(1e6, (8192, 64), 32768, order="blocks", sections=(16, 24, 24))),
    ("cosmos3_edge_text",
     Model(1e8, 128, 131072, preset={THETA: 1e8}, order="turns",
           sections=(24, 20, 20))),
    # Keys of their own
    ("nomic_bert",
     Model(1e3, (768, 12), 2048, share=1,
           names=_GPT_NAMES | {SHARE: "rotary_emb_fraction"}, drops=(SHARE,))),
    ("sarvam_mla", Model(1e4, 64, 4096, latent=True, types={"deepseek_yarn": "yarn"})),
    ("jetmoe", Model(1e4, 128, 4096, names={HEAD: "kv_channels"})),
    ("cohere2_moe", Model(1e4, 128, 8192, drops=("rope_scaling",))),
    ("muse_glimmer_text", Model(1e4, 128, 131072, ignores=("layer_rope_theta",))),
    ("moonshine",
     Model(1e4, (288, 8), 512, share=0.9,
           names={HEADS: "decoder_num_attention_heads"})),
    ("esm",
     Model(1e4, (768, 12), 1026, drops=_SCALING,
           needs=("position_embedding_type", "rotary"))),
    ("roformer", Model(1e4, (768, 12), 1536, drops=_ALL, ignores=(HEAD,))),
    ("dots3_note_audio_encoder",
     Model(1e4, (1280, 20), 6000, share=0.5, ignores=(HEAD,))),
    ("dbrx",
     Model(1e4, (2048, 16), 2048,
           names={WIDTH: "d_model", HEADS: "n_heads", LENGTH: "max_seq_len",
                  THETA: "attn_config.rope_theta"})),
    ("gpt_neox_japanese",
     Model(1e4, (2560, 32), 2048, share=1, names=_NEOX_NAMES, drops=(THETA, SHARE))),
    ("zamba2",
     Model(1e4, (2560, 32), 4096, widening=2, names={HEAD: "attention_head_dim"},
           others={"use_mem_rope": False}, needs=("use_mem_rope", True))),
    ("phi3", Model(1e4, (3072, 32), 4096, share=1, others={ORIGINAL_LENGTH: 4096})),
    ("phi4_multimodal",
     Model(1e4, (3072, 32), 131072, share=1, others={ORIGINAL_LENGTH: 4096})),
    ("codegen gptj",
     Model(1e4, (4096, 16), 2048, names=_GPT_NAMES, others={"rotary_dim": 64},
           drops=_ALL)),
    ("granitemoehybrid",
     Model(1e4, (4096, 32), 2048, needs=("position_embedding_type", "rope"))),
    ("hunyuan_v1_dense hunyuan_v1_moe", Model(1e4, (4096, 32), 2048, types=_ALPHA)),
    ("bamba", Model(1e4, (4096, 32), 262144, share=0.5, drops=(SHARE,))),
    ("falcon",
     Model(1e4, (4544, 71), 2048, names={WIDTH: "n_embed"}, others={"alibi": False},
           needs=("alibi", False))),
    ("gpt_neox",
     Model(1e4, (6144, 64), 2048, share=0.25, names=_NEOX_NAMES, drops=(THETA, SHARE))),
    ("minimax_m3_vl_text", Model(5e6, 128, 524288, share=1, ignores=("rotary_dim",))),
    ("bailing_hybrid",
     Model(6e6, 64, 262144, latent=True, names={LENGTH: "model_max_length"})),
    ("wav2vec2-bert", replace(_SPEECH, head=(1024, 16))),
    ("wav2vec2-conformer", replace(_SPEECH, head=(768, 12))),
    ("seamless_m4t",
     replace(_SPEECH, head=(1024, 16),
           names={**_SPEECH.names, HEADS: "speech_encoder_attention_heads"})),
    # Around a text model, with defaults of their own
    ("fast_vlm", Model(1e4, (3584, 28), 32768, text="qwen2")),
    ("fun_asr_nano", Model(1e4, 128, 40960, text="qwen3")),
    ("got_ocr2 pp_chart2table", Model(1e6, (1024, 16), 32768, text="qwen2")),
    ("idefics2", Model(1e4, (4096, 32), 32768, text="mistral")),
    ("lighton_ocr", Model(1e6, 128, 40960, text="qwen3")),
    ("mistral3", Model(1e9, 128, 131072, text="mistral")),
    ("moss_transcribe_diarize", Model(1e6, 128, 131072, text="qwen3")),
    ("omniasr", Model(1e4, (4096, 8), 8192, text="llama")),
    ("pe_audio pe_audio_video pe_video",
     Model(None, (1024, 16), 8192, layers=_MODERNBERT, text="modernbert")),
    ("qwen3_asr", Model(1e4, 128, 65536, text="qwen3")),
    ("glmasr", Model(1e4, (2048, 16), 8192, fills_text=True)),
    ("voxtral", Model(1e8, 128, 131072, fills_text=True)),
    ("voxtral_realtime", Model(1e6, 128, 131072, fills_text=True)),
    # Not in transformers: these come with their code
    ("chatglm",
     Model(1e4, 128, share=0.5,
           names={HEAD: "kv_channels", "theta_ratio": "rope_ratio"},
           others={"position_encoding_2d": False},
           needs=("position_encoding_2d", False), ignores=("original_rope",))),
    ("phi3small",
     Model(1e6, (4096, 32), 8192,
           names={THETA: "rope_embedding_base",
                  "position_scale": "rope_position_scale"},
           others={"short_mscale": 1})),
    ("qwen",
     Model(1e4, 128, 8192, share=1,
           names={HEAD: "kv_channels", LENGTH: "seq_length",
                  "stepped": "use_dynamic_ntk"}, others={"stepped": True},
           types={"default": "stepped_ntk"})),
    ("internlm",
     Model(1e4, (4096, 32), 2048,
           names={THETA: "rotary.base", "rope_type": "rotary.type",
                  "factor": "rotary.scaling_factor"},
           others={"rope_type": "default", "factor": 1}, types={"origin": "default"})),
    # The 13B models have ALiBi instead, and only their size says so.
    ("baichuan", Model(1e4, (4096, 32), 4096, needs=(WIDTH, 4096))),
    # No tables
    ("cohere_compass_vision dinov3_vit dots3_note_vision_encoder edgetam_video "
     "efficientloftr eomt_dinov3 ernie4_5_vl_moe_vision exaone4_5_vision "
     "gemma4_vision glm4v_moe_vision glm4v_vision glm5_next_vision glm_ocr_vision "
     "inkling2_vision kimi_k25_vision lfm3_vl_vision llama4_vision_model "
     "llava_onevision1_5_vision minimax_m3_vl_vision mlcd mlcd_vision_model "
     "muse_glimmer_vision muse_spark_vision ovis2_5_vision paddleocr_vl_vision "
     "pixtral qwen2_5_omni_vision_encoder qwen2_5_vl_vision qwen2_vl_vision "
     "qwen3_5_moe_vision qwen3_5_vision qwen3_omni_moe_vision_encoder "
     "qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision "
     "qwen4_vision sam2_video sam3_tracker_video sam3_vit_model sapiens2 "
     "step3p5_vision video_llama_3_vision vjepa2",
     Model(refusal="rotates by places on a grid; see axial_rope_tables")),
    ("glm5_next_text kimi_linear", Model(refusal="has no RoPE")),
    ("mistral_large4_text", Model(refusal="has frequencies among its weights")),
    ("clvp clvp_encoder", Model(refusal="has a RoPE width of its own")),
    ("blt",
     Model(refusal="has RoPE settings for each part; pass its decoder_config, say")),
]
# fmt: on

MODELS = {name: model for names, model in _ROWS for name in names.split()}
