"""Language codes, task prefixes and prompts, from descriptions of models. No test here needs PyTorch."""

import pytest

from ensemble_kd_jax.errors import UserError
from ensemble_kd_jax.pretrained.prompts import InputFormat, ModelDescription, build_input_format, validate_prompt

SEQ2SEQ = {"is_encoder_decoder": True}
NLLB_CODES = "acm_Arab arb_Arab ces_Latn deu_Latn eng_Latn khk_Cyrl nno_Latn nob_Latn pes_Arab prs_Arab ron_Latn "
NLLB_CODES += "srp_Cyrl swh_Latn tgl_Latn yue_Hant zho_Hans zho_Hant zsm_Latn"
NLLB = ModelDescription(SEQ2SEQ, "NllbTokenizer", ["▁the", *NLLB_CODES.split()])
M2M100 = ModelDescription(SEQ2SEQ, "M2M100Tokenizer", ["__en__", "__de__", "__no__", "__zh__"])
MBART = ModelDescription(SEQ2SEQ, "MBartTokenizer", ["en_XX", "ro_RO", "zh_CN"])
MBART50 = MBART._replace(tokenizer_class="MBart50Tokenizer")
MADLAD = ModelDescription(SEQ2SEQ, "T5Tokenizer", ["<2de>", "<2fr>", "<2fr_CA>", "<2zh>", "<2zh_Hant>", "<2zh_Latn>"])
T5_TASKS = {"summarization": {"prefix": "summarize: "}, "translation_en_to_ro": {"prefix": "English to Romanian: "}}
T5 = ModelDescription(SEQ2SEQ | {"task_specific_params": T5_TASKS}, "T5Tokenizer", [])
MARIAN = ModelDescription(SEQ2SEQ, "MarianTokenizer", [], languages=("eng", "deu"))
MARIAN_GROUP = ModelDescription(SEQ2SEQ, "MarianTokenizer", [">>fra<<", ">>cmn_Hans<<"], languages=("en", "mul"))
CHAT = ModelDescription({}, "GPT2Tokenizer", [], has_chat_template=True)


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("de", "deu_Latn"), ("DE", "deu_Latn"), ("ger", "deu_Latn"), ("de-AT", "deu_Latn"), ("cs", "ces_Latn"),
        ("ar", "arb_Arab"), ("acm", "acm_Arab"), ("mn", "khk_Cyrl"), ("no", "nob_Latn"), ("nn", "nno_Latn"),
        ("fa", "pes_Arab"), ("prs", "prs_Arab"), ("sw", "swh_Latn"), ("ms", "zsm_Latn"), ("tl", "tgl_Latn"),
        ("sr", "srp_Cyrl"), ("zh", "zho_Hans"), ("zh-TW", "zho_Hant"), ("zho_Hant", "zho_Hant"), ("yue", "yue_Hant"),
    ],
)  # fmt: skip
def test_nllb_code_has_the_language_and_script(tag, expected):
    assert build_input_format(NLLB, ("en", tag)) == InputFormat("{text}", "eng_Latn", expected, "forced_bos_token_id")


@pytest.mark.parametrize(
    ("model", "target", "expected"),
    [
        (M2M100, "nb", InputFormat("{text}", "en", "__no__", "forced_bos_token_id")),
        (MBART, "ro", InputFormat("{text}", "en_XX", "ro_RO", "decoder_start_token_id")),
        (MBART50, "zh", InputFormat("{text}", "en_XX", "zh_CN", "forced_bos_token_id")),
        (MADLAD, "fr", InputFormat("<2fr> {text}")),
        (MADLAD, "fr-CA", InputFormat("<2fr_CA> {text}")),
        (MADLAD, "zh-TW", InputFormat("<2zh_Hant> {text}")),
        (T5, "ron", InputFormat("English to Romanian: {text}")),
        (MARIAN, "de", InputFormat()),
        (MARIAN_GROUP, "zh", InputFormat(">>cmn_Hans<< {text}")),
    ],
)
def test_each_family_gets_its_codes_or_prefix(model, target, expected):
    assert build_input_format(model, ("en", target)) == expected


@pytest.mark.parametrize(
    ("model", "languages", "message"),
    [
        (NLLB, ("en", "dx"), "data.target=dx. Its codes include deu_Latn"),
        (NLLB, ("src", "de"), "data.source=src"),
        (NLLB, ("mn-Mong", "de"), "data.source=mn-Mong"),
        (M2M100, ("en", "zh-TW"), "data.target=zh-TW"),
        (MBART50, ("en", "de"), "data.target=de"),
        (MADLAD, ("en", "xx"), "data.target=xx"),
        (T5, ("ro", "en"), "translates en-ro, but data.source=ro and data.target=en.*teachers.prefix"),
        (MARIAN, ("de", "en"), "translates eng-deu, but data.source=de"),
        (MARIAN_GROUP, ("en", "de"), "data.target=de"),
        (CHAT, ("en", "xx"), "data.target=xx is not a known language code"),
        (CHAT._replace(has_chat_template=False), ("en", "de"), "nor a chat model"),
    ],
)
def test_a_language_that_the_model_lacks_is_rejected(model, languages, message):
    with pytest.raises(UserError, match=message):
        build_input_format(model, languages)


def test_the_prefix_key_replaces_the_task_prefix():
    assert build_input_format(T5, ("de", "en"), prefix="to English:").format_text("Hund") == "to English: Hund"


def test_the_default_prompt_names_both_languages():
    prompt = build_input_format(CHAT, ("eng", "zh-TW")).format_text("a {target_language} dog")
    assert "from English into Chinese (Traditional, Taiwan)." in prompt
    assert prompt.endswith("\n\na {target_language} dog")


def test_a_custom_prompt_needs_neither_a_chat_template_nor_known_codes():
    model = CHAT._replace(has_chat_template=False)
    input_format = build_input_format(model, ("en", "xx"), r'{source_language}: {"a": 1} {text}\nCipher:')
    assert input_format.format_text("dog") == 'English: {"a": 1} dog\nCipher:'


@pytest.mark.parametrize("prompt", ["Translate:", "Into {target}: {text}"])
def test_a_prompt_with_wrong_placeholders_is_rejected(prompt):
    with pytest.raises(UserError, match=r"must contain \{text\}"):
        validate_prompt(prompt)
