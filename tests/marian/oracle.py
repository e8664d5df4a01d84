"""Builds and runs Marian models with transformers. It needs PyTorch, and does not import ensemble_kd_jax.

python oracle.py stored           creates the small models next to this file, with their expected outputs
python oracle.py build DIR        builds a model of OPUS-MT's size from DIR/source.txt and DIR/target.txt
python oracle.py run DIR MODEL    runs the model in directory MODEL on DIR/pairs.json, and writes DIR/expected.*
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import sentencepiece
import torch
import transformers

PAIRS = [
    ("The dog sees a cat.", "Der Hund sieht eine Katze."),
    (">>de<< A cat and the dogs.", "Eine Katze und die Hunde."),
    ("Zebra ß 你", "Größe"),
]
BATCH_SIZE = 50


def write_vocabularies(directory, texts, *, is_separate, **trainer_options):
    """Write a SentencePiece model for each side and, as in OPUS-MT, the ids of the pieces. Return the piece lists."""
    piece_sets = []
    for side, lines in zip(("source", "target"), texts, strict=True):
        with (directory / f"{side}.spm").open("wb") as file:
            options = {"hard_vocab_limit": False, "minloglevel": 2} | trainer_options
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
        processor = sentencepiece.SentencePieceProcessor(str(directory / f"{side}.spm"))
        piece_sets.append({processor.id_to_piece(token) for token in range(3, len(processor))})
    if not is_separate:
        piece_sets = [(piece_sets[0] | piece_sets[1] | {">>de<<", "你"}) - {"b"}]
    piece_lists = [["</s>", "<unk>", *sorted(pieces)] for pieces in piece_sets]
    pad_id = min(map(len, piece_lists))
    for file_name, pieces in zip(("vocab.json", "target_vocab.json"), piece_lists, strict=False):
        pieces.insert(pad_id, "<pad>")
        (directory / file_name).write_text(json.dumps({piece: token for token, piece in enumerate(pieces)}))
    tokenizer_config = {"source_lang": "en", "target_lang": "de", "separate_vocabs": is_separate}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return piece_lists


def build_model(directory, piece_lists, *, layers, width, heads):
    """Save and return a model with random weights. Two `piece_lists` give it separate embeddings."""
    is_separate = len(piece_lists) == 2
    pad_id = piece_lists[0].index("<pad>")
    stack_config = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    config = transformers.MarianConfig(
        vocab_size=len(piece_lists[0]),
        decoder_vocab_size=len(piece_lists[-1]),
        d_model=width,
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in stack_config.items()},
        **({"share_encoder_decoder_embeddings": False} if is_separate else {"scale_embedding": True}),
        activation_function="gelu" if is_separate else "swish",
        max_position_embeddings=512,
        pad_token_id=pad_id,
        decoder_start_token_id=pad_id,
    )
    torch.manual_seed(0)
    model = transformers.MarianMTModel(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "positions" not in name:
                noise = torch.randn_like(weight) * (width**-0.5 if weight.ndim > 1 else 0.1)
                weight += noise * (0.3 if "embed" in name or "shared" in name else 1)
        model.final_logits_bias += 0.1 * torch.randn_like(model.final_logits_bias)
        if not is_separate:  # The other model keeps a non-zero padding row, as after fine-tuning in transformers.
            model.model.shared.weight[pad_id] = 0
    model.save_pretrained(directory)
    (directory / "generation_config.json").unlink()
    return model


def write_expected_outputs(directory, model_directory, pairs, steps=None):
    """Write the logits of the first five pairs, and all greedy translations, of at most `steps` tokens before EOS."""
    tokenizer = transformers.MarianTokenizer.from_pretrained(model_directory)
    model, loading_info = transformers.MarianMTModel.from_pretrained(model_directory, output_loading_info=True)
    assert not any(loading_info.values()), loading_info
    model = model.float().eval()
    logits = {}
    for index, (source, target) in enumerate(pairs[:5]):
        batch = tokenizer([source], text_target=[target], return_tensors="pt")
        with torch.no_grad():
            logits[f"logits {index}"] = model(**batch).logits[0]
    options = {"max_new_tokens": steps + 1, "bad_words_ids": [[1], [model.config.pad_token_id]]} if steps else {}
    translations = []
    for start in range(0, len(pairs), BATCH_SIZE):
        sources = [source for source, _ in pairs[start : start + BATCH_SIZE]]
        output = model.generate(**tokenizer(sources, return_tensors="pt", padding=True), num_beams=1, **options)
        translations += tokenizer.batch_decode(output, skip_special_tokens=True)
    safetensors.torch.save_file(logits, directory / "expected.safetensors")
    (directory / "expected.json").write_text(json.dumps({"pairs": pairs, "steps": steps, "greedy": translations}))


def create_stored_models():
    texts = [[*side, *(line.replace(".", "s") for line in side)] for side in zip(*PAIRS[:2], strict=True)]
    texts[0] = [line.removeprefix(">>de<< ") + " Zebra" for line in texts[0]]
    for name in ("joint", "separate"):
        directory = Path(__file__).with_name(name)
        directory.mkdir(exist_ok=True)
        piece_lists = write_vocabularies(
            directory, texts, is_separate=name == "separate", vocab_size=40, normalization_rule_name="identity"
        )
        model = build_model(directory, piece_lists, layers=2, width=8, heads=2)
        write_expected_outputs(directory, directory, PAIRS, steps=6)
        if name == "joint":
            state = {key: tensor for key, tensor in model.state_dict().items() if "positions" not in key}
            torch.save(state, directory / "archive.bin")
            half_state = {key: tensor.half() for key, tensor in state.items()}
            torch.save(half_state, directory / "stream.bin", _use_new_zipfile_serialization=False)


def main():
    match [sys.argv[1], *map(Path, sys.argv[2:])]:
        case ["stored"]:
            create_stored_models()
        case ["build", directory]:
            texts = [(directory / f"{side}.txt").read_text().split("\n") for side in ("source", "target")]
            piece_lists = write_vocabularies(directory, texts, is_separate=False, vocab_size=32_000)
            build_model(directory, piece_lists, layers=6, width=512, heads=8)
        case ["run", directory, model_directory]:
            write_expected_outputs(directory, model_directory, **json.loads((directory / "pairs.json").read_text()))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
