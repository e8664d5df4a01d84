"""Small random models of each family, built with transformers' classes, against transformers' own `generate`."""

import io
import json

import pytest
import sentencepiece

torch = pytest.importorskip("torch", reason="the extra [transformers] is not installed")
transformers = pytest.importorskip("transformers", reason="the extra [transformers] is not installed")

from ensemble_kd_jax.config.schema import DecodeConfig  # noqa: E402
from ensemble_kd_jax.errors import UserError  # noqa: E402
from ensemble_kd_jax.pretrained import generator as generator_module  # noqa: E402
from ensemble_kd_jax.pretrained.files import resolve_model  # noqa: E402
from ensemble_kd_jax.pretrained.generator import Generator, TextCodec  # noqa: E402
from ensemble_kd_jax.pretrained.process import PretrainedTranslator  # noqa: E402
from ensemble_kd_jax.pretrained.search import compute_top_k  # noqa: E402
from ensemble_kd_jax.pretrained.worker import TeacherSettings  # noqa: E402

LINES = ["a dog runs", "the old man reads a long book at home", "hi", "two cats sleep here", "a dog runs", "we sing"]
LANGUAGES = ("en", "de")
MAX_NEW_TOKENS = 40
PIECES = ["▁", *"abcdefghijklmnopqrstuvwxyzEGRT:."]
BART_SIZES = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 128, "tie_word_embeddings": False,
}  # fmt: skip
CHAT_TEMPLATE = (
    "{% for message in messages %}<u>{{ message.content }}</s>{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
)


def create_unigram_vocabulary(*special_tokens):
    return [(token, 0.0) for token in special_tokens] + [(piece, -1.0) for piece in PIECES]


def create_bpe_vocabulary(*special_tokens):
    return {token: index for index, token in enumerate([*special_tokens, *PIECES])}


def write_sentencepiece_files(directory, *special_tokens):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, model_type="char", hard_vocab_limit=False, minloglevel=2
    )
    (directory / "pieces.spm").write_bytes(model.getvalue())
    (directory / "pieces.json").write_text(json.dumps(create_bpe_vocabulary(*special_tokens)))
    return str(directory / "pieces.spm"), str(directory / "pieces.json")


def build_family(family, directory):
    """Return a config, a tokenizer, a source template and the arguments of `generate`, as the model's card has them."""
    fairseq_tokens = ("<s>", "<pad>", "</s>", "<unk>")
    template = "{}"
    if family in ("t5", "madlad", "umt5"):
        tokens = ("<pad>", "</s>", "<unk>", *(["<2de>", "<2fr>"] if family == "madlad" else []))
        tokenizer = transformers.T5Tokenizer(vocab=create_unigram_vocabulary(*tokens), extra_ids=0)
        config_class = transformers.UMT5Config if family == "umt5" else transformers.T5Config
        config = config_class(d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0)
        config.task_specific_params = {"translation_en_to_de": {"prefix": "to German: "}}
        return config, tokenizer, "<2de> {}" if family == "madlad" else "to German: {}", {}
    if family in ("llama", "gemma3"):
        tokenizer = transformers.LlamaTokenizer(vocab=create_bpe_vocabulary("<unk>", "<s>", "</s>"), merges=[])
        tokenizer.add_special_tokens({"extra_special_tokens": ["<u>", "<a>"]})
        tokenizer.chat_template = CHAT_TEMPLATE
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"num_key_value_heads": 1, "head_dim": 8, "eos_token_id": [2, tokenizer.convert_tokens_to_ids("<u>")]}
        if family == "gemma3":  # Its cache has sliding-window layers.
            config = transformers.Gemma3TextConfig(**sizes, sliding_window=16, tie_word_embeddings=False)
        else:
            config = transformers.LlamaConfig(**sizes)
        prompt = "Translate this text from English into German. Reply with the translation only.\n\n{}"
        return config, tokenizer, prompt, {}
    if family == "marian":
        pieces, vocabulary = write_sentencepiece_files(directory, "</s>", "<unk>", "<pad>", ">>deu<<", ">>fra<<")
        tokenizer = transformers.MarianTokenizer(pieces, pieces, vocabulary, source_lang="en", target_lang="mul")
        config = transformers.MarianConfig(**BART_SIZES, pad_token_id=2, decoder_start_token_id=2, eos_token_id=0)
        config.decoder_vocab_size = len(tokenizer)
        return config, tokenizer, ">>deu<< {}", {}
    if family == "m2m100":
        pieces, vocabulary = write_sentencepiece_files(directory, *fairseq_tokens)
        tokenizer = transformers.M2M100Tokenizer(vocabulary, pieces, src_lang="fr")
        codes = ("en", "__de__")
    elif family == "nllb":
        tokenizer = transformers.NllbTokenizer(vocab=create_bpe_vocabulary(*fairseq_tokens), src_lang="fra_Latn")
        codes = ("eng_Latn", "deu_Latn")
    else:
        tokenizer_class = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
        vocabulary = create_unigram_vocabulary(*fairseq_tokens, "en_XX", "de_DE", "fr_XX")
        tokenizer = tokenizer_class(vocab=vocabulary, src_lang="fr_XX")
        codes = ("en_XX", "de_DE")
    tokenizer.save_pretrained(directory)  # With another source language than the run's.
    tokenizer.src_lang = codes[0]
    config_class = transformers.MBartConfig if family.startswith("mbart") else transformers.M2M100Config
    argument = "decoder_start_token_id" if family == "mbart" else "forced_bos_token_id"
    config = config_class(**BART_SIZES, decoder_start_token_id=2)
    return config, tokenizer, template, {argument: tokenizer.convert_tokens_to_ids(codes[1])}


def save_random_model(family, directory):
    """Save a model whose outputs depend on the source and end at varied lengths. Return its oracle."""
    config, tokenizer, template, generate_arguments = build_family(family, directory)
    if not (directory / "tokenizer_config.json").exists():
        tokenizer.save_pretrained(directory)
    config.vocab_size = 1 + max([*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_code_to_id", {}).values()])
    torch.manual_seed(0)
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto_class.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2 and "embed_positions" not in name:
                parameter.normal_(0, 0.5)
    generation_config = model.generation_config
    generation_config.forced_eos_token_id = None
    generation_config.early_stopping = True if config.model_type in ("t5", "mbart") else None
    generation_config.num_beams = 2
    generation_config.repetition_penalty = 1.3
    generation_config.exponential_decay_length_penalty = (3, 1.12)
    generation_config.suppress_tokens = sorted(
        set(tokenizer.all_special_ids) - {tokenizer.eos_token_id, *generate_arguments.values()}
    )
    model.save_pretrained(directory)

    def generate_line(line, **options):
        """Return the output for `line` alone, without padding."""
        if config.is_encoder_decoder:
            inputs = tokenizer(template.format(line), return_tensors="pt")
        else:
            messages = [{"role": "user", "content": template.format(line)}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        (tokens,) = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, **generate_arguments, **options)
        tokens = tokens[1 if config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
        assert len(tokens) < MAX_NEW_TOKENS
        tokens = tokens[1:] if "forced_bos_token_id" in generate_arguments else tokens
        return tokenizer.decode(tokens, skip_special_tokens=True).strip()

    return generate_line


def create_generator(directory, languages=LANGUAGES, core_count=1):
    return Generator(directory, TextCodec(directory, languages), "auto", core_count)


def translate_lines(generator, lines, **options):
    decode_config = DecodeConfig(**{"length_ratio": 0, "length_extra": MAX_NEW_TOKENS} | options)
    return [part[0].text if part else None for (part,) in generator.translate_lines(lines, decode_config)]


@pytest.mark.parametrize(
    "family", ["t5", "umt5", "madlad", "marian", "nllb", "m2m100", "mbart", "mbart50", "llama", "gemma3"]
)
def test_lines_equal_those_of_generate(family, tmp_path):
    generate_line = save_random_model(family, tmp_path)
    generator = create_generator(tmp_path)
    outputs = set()
    for beam, length_penalty in ((1, 1.0), (3, 0.6), (4, 1.0)):
        options = {"num_beams": beam, "length_penalty": length_penalty} if beam > 1 else {"num_beams": 1}
        expected = [generate_line(line, **options) for line in LINES]
        actual = translate_lines(generator, LINES, beam=beam, length_penalty=length_penalty)
        assert actual == expected
        outputs.update(filter(None, expected))
    assert len(outputs) >= 3


@pytest.mark.parametrize("column_count", [5, 1280, 3001])
def test_top_k_equals_that_of_torch(column_count):
    scores = torch.randn(7, column_count, generator=torch.Generator().manual_seed(0))
    scores[0, -1] = 9
    torch.testing.assert_close(compute_top_k(scores, 4), tuple(scores.topk(4)))


@pytest.mark.parametrize("family", ["nllb", "llama"])
def test_a_long_line_is_split_without_loss(family, tmp_path):
    save_random_model(family, tmp_path)
    codec = TextCodec(tmp_path, LANGUAGES, prompt="{text}")
    line = "a dog runs and " * 40 + "stops. The cat sleeps."
    parts = codec.encode_line(line, DecodeConfig())
    assert len(parts) > 2
    assert " ".join(codec.tokenizer.decode(part.tokens, skip_special_tokens=True).strip() for part in parts) == line
    assert max(max(len(part.tokens), part.max_output_length) for part in parts) < codec.config.max_position_embeddings
    assert codec.encode_line("\u200b", DecodeConfig()) == []
    assert codec.encode_text("a </s> b").count(codec.tokenizer.eos_token_id) == 1


def test_an_output_that_reaches_the_length_limit_is_not_returned(tmp_path):
    save_random_model("mbart50", tmp_path)
    config = transformers.GenerationConfig.from_pretrained(tmp_path, forced_eos_token_id=2, min_new_tokens=4)
    config.save_pretrained(tmp_path)
    assert translate_lines(create_generator(tmp_path), LINES, length_extra=3) == [None] * len(LINES)


def test_a_batch_that_exhausts_memory_is_halved(tmp_path, monkeypatch):
    save_random_model("nllb", tmp_path)
    generator = create_generator(tmp_path)
    expected = translate_lines(generator, LINES)
    search_batch = generator_module.search_batch

    def search_small_batch(model, sources, *arguments):
        if len(sources) > 2:
            raise torch.OutOfMemoryError
        return search_batch(model, sources, *arguments)

    monkeypatch.setattr(generator_module, "search_batch", search_small_batch)
    assert translate_lines(generator, LINES) == expected


def test_a_full_gpu_falls_back_to_the_cpu(tmp_path, monkeypatch):
    def raise_out_of_memory(_index):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    save_random_model("nllb", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", raise_out_of_memory)
    assert create_generator(tmp_path).model.device.type == "cpu"


def test_remote_code_is_rejected_and_not_run(tmp_path):
    save_random_model("llama", tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    config = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="needs its own Python code"):
        create_generator(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pattern", "message"), [("token*", "tokenizer"), ("model.safetensors", "cannot be loaded by transformers")]
)
def test_a_directory_with_missing_files_is_rejected(tmp_path, pattern, message):
    save_random_model("t5", tmp_path)
    for path in tmp_path.glob(pattern):
        path.unlink()
    with pytest.raises(UserError, match=message):
        create_generator(tmp_path)


def test_the_worker_process_gives_the_same_lines(tmp_path):
    save_random_model("m2m100", tmp_path)
    expected = [line or "" for line in translate_lines(create_generator(tmp_path), LINES)]
    decode_config = DecodeConfig(length_ratio=0, length_extra=MAX_NEW_TOKENS)
    with PretrainedTranslator(TeacherSettings(resolve_model(str(tmp_path)), LANGUAGES), decode_config) as translator:
        assert [hypothesis.text for (hypothesis,) in translator.generate_nbest([*LINES, ""])] == [*expected, ""]


@pytest.mark.long
def test_t5_small_equals_generate():
    files = resolve_model("google-t5/t5-small")
    files.fetch_weights()
    directory = files.fetch_directory()
    lines = ["Hello.", "A woman in a red coat waits for the bus in the rain.", "The committee approved the budget."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer([f"translate English to French: {line}" for line in lines], padding=True, return_tensors="pt")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    expected = tokenizer.batch_decode(
        model.generate(**inputs, num_beams=4, max_new_tokens=256), skip_special_tokens=True
    )
    generator = create_generator(directory, ("en", "fr"), core_count=2)
    assert translate_lines(generator, lines) == expected
