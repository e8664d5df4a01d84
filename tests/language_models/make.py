"""Creates a very small random BERT and GPT-2 with transformers, and records their hidden states. It needs PyTorch."""

from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

TEXT = "The dog sees a cat."
ARCHITECTURE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 24}
GPT2_EOS = "<|endoftext|>"

torch.manual_seed(0)
bert_tokenizer = tokenizers.BertWordPieceTokenizer(lowercase=False)
bert_tokenizer.train_from_iterator([TEXT, "Größe MASK x"] * 2, 40)
gpt2_tokenizer = tokenizers.ByteLevelBPETokenizer()
gpt2_tokenizer.train_from_iterator([TEXT] * 2, 266, special_tokens=[GPT2_EOS])
for name, tokenizer, model_class, overrides, special_tokens in [
    ("bert", bert_tokenizer, transformers.BertForMaskedLM, {"intermediate_size": 12}, ["[CLS]", "[SEP]"]),
    ("gpt2", gpt2_tokenizer, transformers.GPT2LMHeadModel, {"bos_token_id": 0, "eos_token_id": 0}, [GPT2_EOS] * 2),
]:
    directory = Path(__file__).with_name(name)
    config = model_class.config_class(vocab_size=tokenizer.get_vocab_size(), **ARCHITECTURE, **overrides)
    model = model_class(config).eval()
    with torch.no_grad():
        for parameter_name, weight in model.named_parameters():
            weight += torch.randn_like(weight) * (0.01 if "_embeddings" in parameter_name else 0.4)
        bos_id, eos_id = map(tokenizer.token_to_id, special_tokens)
        ids = torch.tensor([bos_id, *tokenizer.encode(TEXT, add_special_tokens=False).ids, eos_id])
        states = model.base_model(ids[None]).last_hidden_state[0]
    model.save_pretrained(directory)
    (directory / "generation_config.json").unlink(missing_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)
    safetensors.torch.save_file({"ids": ids, "states": states}, directory / "expected.safetensors")
