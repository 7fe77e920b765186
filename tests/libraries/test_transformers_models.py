"""The types of model in transformers' registry, forward and backward, against the real PyTorch.

These are the types for which `tiny_transformers` makes a model and inputs that run on PyTorch, but for five whose
results chance or rounding decides: afmoe (its router starts with ties), vit_mae (a random mask), mobilevit (subnormal
outputs), and regnet and fastspeech2_conformer (an input of a ReLU is within rounding of 0).
"""

import pytest

from tests.libraries.harness import compare
from tests.libraries.tiny_transformers import output_and_gradients, tiny_model

KINDS = {
    "tiny": """
        aimv2_vision_model albert altclip apertus apertus1p5_text arcee aria aria_text audioflamingo3 axk1 axk2
        aya_vision bart beam beit bert bert-generation big_bird bigbird_pegasus biogpt bit bitnet blenderbot
        blenderbot-small blip bloom camembert canine chinese_clip chinese_clip_vision_model clip clip_text_model
        clip_vision_model clipseg codegen cohere cohere2 cohere2_moe cohere2_vision convbert cosmos3_omni cpmant ctrl
        cwm data2vec-audio data2vec-text data2vec-vision deberta deberta-v2 deepseek_v3 deepseek_v32 deepseek_v4
        deepseek_vl deepseek_vl_hybrid deit diffllama dinov2 dinov2_with_registers dinov3_convnext dinov3_vit distilbert
        doge dots3_note_text dpr dpt electra embedding_gemma2 embedding_gemma2_text ergo ernie ernie4_5 ernie4_5_moe
        eurobert exaone exaone4 exaone4_5 exaone_moe falcon falcon_h1 falcon_mamba flaubert flava flex_olmo flint fnet
        focalnet fsmt fuyu gemma gemma2 gemma3 gemma3_text gemma4_unified gemma4_unified_text git glm glm4 glm4_moe
        glm4_moe_lite glm_moe_dsa glmasr glpn got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj
        granite granite_docling_text granite_speech granite_speech_plus granite_swa granitemoe granitemoe_swa
        granitemoeshared groupvit gte helium higgs_audio_v2 hrm_text hubert hy_v3 hy_v4 hyperclovax
        hyperclovax_vision_v2 ibert idefics2 idefics3 ijepa imagegpt inkling2_loop_text inkling2_text inkling_mm_model
        inkling_text internlm3 internvl internvl_vision iquestcoder jais2 jetmoe jina_embeddings_v3 kimi_k25 kolibri1
        kosmos-2.5 laguna lara_mini layoutlm led lfm2 lfm2_vl lfm3 lfm3_vl lighton_ocr llama llama4_text llava
        llava_next llava_next_video llava_onevision longcat_flash longformer longt5 m2m_100 mamba marian markuplm mbart
        megatron-bert mellum metaclip_2 mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2 minimax_m3_vl
        minimax_m3_vl_text ministral3 mistral mistral3 mistral_large4 mistral_large4_text mixtral mlcd mlcd_vision_model
        mllama mobilebert mobilenet_v1 mobilenet_v2 modernbert modernbert-decoder modernvbert molmo2_text molmo3_text
        moonshine moshi moss_transcribe_diarize moss_transcribe_diarize_audio mpnet mpt mra mt5 muse_glimmer_text
        muse_spark_text musicflamingo mvp nanochat nemotron_h nllb-moe nomic_bert nystromformer olmo olmo2 olmo3
        olmo_hybrid olmoe omniasr openai-gpt openai_privacy_filter opt ovis2 ovis2_5 owlv2 owlvit paligemma param2moe
        pegasus pegasus_x persimmon phi phi3 phi4_multimodal phimoe pixio pixtral plbart poolformer pp_ocrv6_small_rec
        pp_ocrv6_tiny_rec prophetnet pvt pvt_v2 qianfan_ocr qianfan_ocr_vision qwen2 qwen2_audio qwen2_audio_encoder
        qwen2_moe qwen3 qwen3_asr qwen3_moe qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text radio rembert resnet
        roberta roberta-prelayernorm roc_bert roformer sam3_vision_model sam3_vit_model sam_hq_vision_model
        sam_vision_model sapiens2 sarvam_mla sarvam_moe seed_oss segformer sew sew-d siglip siglip_vision_model smollm3
        smolvlm solar_open splinter squeezebert stablelm starcoder2 swiftformer switch_transformers t5 t5gemma t5gemma2
        tapas textnet tipsv2 tipsv2_text_model tipsv2_vision_model ultrabert ultravbert umt5 unispeech unispeech-sat
        unlimited_ocr vaultgemma video_llama_3 video_llava vipllava vision-text-dual-encoder visual_bert vit vit_msn
        vitdet voxtral voxtral_encoder wav2vec2 wav2vec2-conformer wavlm whisper xglm xlm xlm-roberta xlm-roberta-xl
        xlnet yolos yoso youtu
        """,
    "deeper": """
        aimv2 cosmos3_edge cosmos3_edge_text minicpm_ocr minicpmv4_6 minicpmv4_7 mistral4 neomme paddleocr_vl qwen3_5
        qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen4 qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma
        """,
    "shallow": """
        convnext convnextv2 donut-swin glm_ocr_text gradium_phonon_tts layoutlmv3 levit lilt maskformer-swin mobilevitv2
        pocket_tts swin swinv2
        """,
}
QUICK = "bert", "t5"


def forward_and_backward(kind, scale):
    return output_and_gradients(tiny_model(kind, scale=scale))


@pytest.mark.parametrize(
    ("kind", "scale"),
    [
        pytest.param(kind, scale, marks=() if kind in QUICK else pytest.mark.large)
        for scale, kinds in KINDS.items()
        for kind in kinds.split()
    ],
)
def test_model(kind, scale):
    compare(forward_and_backward, kind, scale, needs="transformers accelerate")
